name: ci-matrix watchdog
description: Marks hung, mismatched, stuck and missing nightlies, with commit statuses and issues.

inputs:
  cancel:
    description: "Cancel a scheduled run whose unfinished jobs are all hung. Needs `actions: write`."
    default: "false"
  dry-run:
    description: Judge and report, but write nothing to GitHub.
    default: "false"

runs:
  using: composite
  steps:
    # Both steps start in this action's root, so Python finds the ci_matrix/ that lies there, and no
    # module of the repository being watched.
    - name: Install the pinned dependencies
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH/.."
        python3 -m venv "$RUNNER_TEMP/ci-matrix-watchdog"
        "$RUNNER_TEMP/ci-matrix-watchdog/bin/python" -m pip install --quiet --disable-pip-version-check \
          --no-compile --no-deps --only-binary :all: --requirement watchdog/requirements.txt

    - name: Sweep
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
        "$RUNNER_TEMP/ci-matrix-watchdog/bin/python" -B -m ci_matrix watchdog -C "$GITHUB_WORKSPACE" \
          --format github "${flags[@]}"
