name: Stand-in for actions/upload-artifact
description: Prints the files into the log, which is the one thing that leaves host and container jobs alike.
inputs:
  name: {description: As upstream, default: artifact}
  path: {description: As upstream, required: true}
  if-no-files-found: {description: As upstream, default: warn}
  include-hidden-files: {description: As upstream, default: "false"}
  overwrite: {description: Ignored}
  retention-days: {description: Ignored}
runs:
  using: composite
  steps:
    - name: Print the files
      shell: bash
      env:
        NAME: ${{ inputs.name }}
        PATTERNS: ${{ inputs.path }}
        IF_NONE: ${{ inputs.if-no-files-found }}
        HIDDEN: ${{ inputs.include-hidden-files }}
      run: |
        shopt -s globstar nullglob
        [ "$HIDDEN" = false ] || shopt -s dotglob
        IFS=$'\n' found=
        echo "upload-stub name $NAME"
        for match in $PATTERNS; do
          match=$(realpath -sm -- "$match")
          if [ -d "$match" ]; then echo "upload-stub root $match"; else echo "upload-stub root ${match%/*}"; fi
          for file in "$match" "$match"/**; do
            if [ -f "$file" ]; then
              found=1
              echo "upload-stub file $(base64 -w0 "$file") $file"
            fi
          done
        done
        [ -n "$found" ] || [ "$IF_NONE" != error ]
