#!/bin/sh
# Written by `ci-matrix hook install`. Run that again to change it, or `ci-matrix hook uninstall` to remove it.
set +e
folder=${0%/*}

# Only preflight's own decision fails the job. After `uninstall`, a runner that has not restarted still comes here.
run_ours() {
  [ -e "$folder/bin/ci-matrix" ] || return 0
  /bin/sh "$folder/bin/ci-matrix" hook completed "$folder" </dev/null
  case $? in
  0) ;;
  78) return 1 ;;
  *) echo "ci-matrix: the runner's hook failed, so this job may not be checked or guarded. Tell the runner's owner." ;;
  esac
}

# A hook that was set in the service's environment is hidden by `.env`, but Runner.Listener was started with it.
hook_of_the_service() {
  listener=$(command -p sed -n 's/^PPid:[[:space:]]*//p' "/proc/$PPID/status")
  command -p tr '\0' '\n' <"/proc/$listener/environ" | command -p sed -n '\,/ci-matrix-hook/job-completed.sh$,d; s/^ACTIONS_RUNNER_HOOK_JOB_COMPLETED=//p'
} 2>/dev/null

# As the runner would have run it.
run_earlier() {
  earlier=${CI_MATRIX_EARLIER_HOOK_JOB_COMPLETED-$(hook_of_the_service)}
  case $earlier in
  '') ;;
  *.js) for node in "$folder"/../externals/node[0-9][0-9]/bin/node; do :; done && "$node" "$earlier" ;;
  *.ps1) pwsh -command ". '$earlier'" ;;
  *) if [ -n "${BASH:-}" ]; then "$BASH" --noprofile --norc -e -o pipefail "$earlier"; else sh -e "$earlier"; fi ;;
  esac
}

run_ours
run_earlier
