name: ci-matrix watchdog
description: Marks hung, mismatched, stuck and missing nightlies, with commit statuses and issues.

inputs:
  cancel:
    description: "Cancel a scheduled run whose unfinished jobs are all surely hung. Needs `actions: write`."
    default: "false"
  dry-run:
    description: Judge and report, but write nothing to GitHub.
    default: "false"

outputs:
  json:
    description: What `ci-matrix watchdog --format json` prints, on one line.
    value: ${{ steps.sweep.outputs.json }}

runs:
  using: composite
  steps:
    # Both steps start in this action's root, so Python finds the ci_matrix/ that lies there, and no
    # module of the repository being watched.
    - name: Install the pinned dependencies
      shell: bash
      env: # pip has no use for these
        CI_MATRIX_RUNNER_TOKEN: ""
        CI_MATRIX_SLACK_WEBHOOK: ""
      run: |
        cd "$GITHUB_ACTION_PATH/.."
        python3 -m venv "$RUNNER_TEMP/ci-matrix-watchdog"
        "$RUNNER_TEMP/ci-matrix-watchdog/bin/python" -m pip install --quiet --disable-pip-version-check \
          --no-compile --no-deps --only-binary :all: --requirement watchdog/requirements.txt

    - name: Sweep
      id: sweep
      shell: bash
      env:
        GITHUB_TOKEN: ${{ github.token }}
        CANCEL: ${{ inputs.cancel }}
        DRY_RUN: ${{ inputs.dry-run }}
      run: |
        flags=()
        add_flag() {
          case "$2" in
            true | True | TRUE) flags+=("--$1") ;;
            false | False | FALSE | "") ;;
            *) echo "::error::the input $1 is neither true nor false; write one of those" && exit 2 ;;
          esac
        }
        add_flag cancel "$CANCEL"
        add_flag dry-run "$DRY_RUN"
        cd "$GITHUB_ACTION_PATH/.."
        if [ -f ci_matrix.zip ]; then # the copy that render keeps in a project
          python3 -I -m zipfile -e ci_matrix.zip "$RUNNER_TEMP/ci-matrix-watchdog/package"
          cd "$RUNNER_TEMP/ci-matrix-watchdog/package"
        fi
        "$RUNNER_TEMP/ci-matrix-watchdog/bin/python" -B -m ci_matrix watchdog -C "$GITHUB_WORKSPACE" \
          --format github "${flags[@]}"
