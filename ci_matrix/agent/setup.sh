#!/bin/sh
# The action's step: lays out the job's folder (see job.py), puts its programs on PATH, and runs preflight.
# Plain sh, since an image may have neither bash nor Python. Only preflight's own decision fails it.

action=${0%/*}/../..
home=$RUNNER_TEMP/ci-matrix

# act gives no container id, and container hooks need not. Their temporary folders tell.
in_job_container() {
  [ -n "${CI_MATRIX_CONTAINER_ID:-}" ] || [ "$RUNNER_TEMP" = /__w/_temp ] || [ "${ACT:-}:$RUNNER_TEMP" = true:/tmp ]
}

guards_all() { case ${CI_MATRIX_INPUT_GUARD_STEPS:-} in *[Aa][Ll][Ll]*) ;; *) return 1 ;; esac }

has_hook() { [ -e "$RUNNER_TEMP/ci-matrix-hook/guards-all" ]; }

make_home() {
  if [ "${CI_MATRIX_HOME:-}" != "$home" ]; then
    # The runner cannot clear what an earlier job's container wrote here as root.
    rm -rf "$home" 2>/dev/null || { home=$home-$(id -u) && rm -rf "$home"; }
  fi
  for part in bin guarded-shells inputs lib guards-all failed; do rm -rf "${home:?}/$part"; done
  mkdir -p "$home/bin" "$home/guarded-shells" "$home/inputs" "$home/lib/ci_matrix" "$home/seen" "$home/running" "$home/steps"
}

# A copy, since the action's own folder may be in the workspace, which checkout empties.
copy_agent() {
  if [ -f "$action/ci_matrix.zip" ]; then
    cp "$action/ci_matrix.zip" "$home/lib"
  else
    for part in __init__.py core vendors software records agent; do
      cp -R "$action/ci_matrix/$part" "$home/lib/ci_matrix" || return
    done
  fi
}

# Preflight reads them from files, since it may have to wait for a later step to install Python.
save_inputs() {
  for name in $(env | sed -n 's/^\(CI_MATRIX_INPUT_[A-Z_]*\)=.*/\1/p') \
    CI_MATRIX_MATRIX CI_MATRIX_CHECK_RUN_ID CI_MATRIX_CONTAINER_ID CI_MATRIX_TARGET; do
    eval "printf %s \"\${$name:-}\"" >"$home/inputs/$name" || return
  done
  if guards_all; then touch "$home/guards-all" || return; fi
  if in_job_container; then touch "$home/in-container" && echo "PATH=$PATH" >"$RUNNER_TEMP/ci-matrix-path"; fi
}

add_program() { cp "$action/ci_matrix/agent/launcher.sh" "$home/$1" && chmod 755 "$home/$1"; }

# Each is tried first, since a shell that cannot start, as on a `noexec` mount, would fail every later step.
add_programs() {
  add_program bin/ci-matrix && add_program bin/ci-matrix-sh && "$home/bin/ci-matrix-sh" -c : || return
  echo "$home/bin" >>"$GITHUB_PATH"
  # In a container the shells also give each step its own PATH back, unless the runner's hook has shells for that.
  guards_all || { in_job_container && ! has_hook; } || return 0
  add_program guarded-shells/sh || return
  # On the host, the runner takes any `bash` on PATH for its default shell.
  if in_job_container || command -v bash >/dev/null; then add_program guarded-shells/bash || return; fi
  echo "$home/guarded-shells" >>"$GITHUB_PATH"
}

# A rendered job fetches the action into a folder of the workspace, which its own steps should not meet.
if [ "${CI_MATRIX_CLEAR:-}" = .ci-matrix ]; then trap 'rm -rf "$GITHUB_WORKSPACE/.ci-matrix"' EXIT; fi

if make_home && copy_agent && save_inputs && add_programs; then
  echo "CI_MATRIX_HOME=$home" >>"$GITHUB_ENV"
  [ -n "${CI_MATRIX_SETTINGS_FILE:-}" ] || echo "CI_MATRIX_SETTINGS_FILE=$home/settings.json" >>"$GITHUB_ENV"
  "$home/bin/ci-matrix" start
else
  problem="ci-matrix could not be set up in RUNNER_TEMP, so nothing is checked or guarded."
  echo "::warning title=ci-matrix::$problem Check that the folder has free space, and may hold programs."
  echo "$problem" >>"$GITHUB_STEP_SUMMARY"
  echo "verdict=unknown" >>"$GITHUB_OUTPUT"
  exit 0
fi
