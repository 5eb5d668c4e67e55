#!/bin/sh
# Written by `ci-matrix hook install`. Run that again to change it, or `ci-matrix hook uninstall` to remove it.
#
# The runner calls copies of this file, as job-started.sh and job-completed.sh. It is sh, so that a hook that was set
# before ours runs even where Python does not.
set +e
folder=${0%/*}

# Only preflight's own decision fails the job. After `uninstall`, a runner that has not restarted still comes here.
run_ours() {
  [ -e "$folder/bin/ci-matrix" ] || return 0
  /bin/sh "$folder/bin/ci-matrix" hook "$1" "$folder" </dev/null
  case $? in
  0) ;;
  78) return 1 ;; # STOP_JOB in job.py
  *) echo "ci-matrix: the runner's hook failed, so this job may not be checked or guarded. Tell the runner's owner." ;;
  esac
}

# A hook that was set in the service's environment is hidden by `.env`, but Runner.Listener was started with it.
hook_of_the_service() {
  listener=$(command -p sed -n 's/^PPid:[[:space:]]*//p' "/proc/$PPID/status")
  command -p tr '\0' '\n' <"/proc/$listener/environ" |
    command -p sed -n "\\,/ci-matrix-hook/${0##*/}\$,d; s/^ACTIONS_RUNNER_HOOK_JOB_$1=//p"
} 2>/dev/null

# Runs the hook $1, as the runner would have.
run_earlier() {
  case $1 in
  '') ;;
  *.js) for node in "$folder"/../externals/node[0-9][0-9]/bin/node; do :; done && "$node" "$1" ;;
  *.ps1) pwsh -command ". '$1'" ;;
  *) if [ -n "${BASH:-}" ]; then "$BASH" --noprofile --norc -e -o pipefail "$1"; else sh -e "$1"; fi ;;
  esac
}

# The owner's hook may reset the devices before we look at them, and clear the temporary folder after we have read it.
if [ "${0##*/}" = job-started.sh ]; then
  run_earlier "${CI_MATRIX_EARLIER_HOOK_JOB_STARTED-$(hook_of_the_service STARTED)}" && run_ours started
else
  run_ours completed
  run_earlier "${CI_MATRIX_EARLIER_HOOK_JOB_COMPLETED-$(hook_of_the_service COMPLETED)}"
fi
