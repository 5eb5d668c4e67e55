#!/bin/sh
# Lays out the job's home (see job.py), lets later steps find its programs, and runs preflight, as the action's step.
# It is plain sh, since an image may have neither bash nor Python. Only preflight's own decision fails it.

action=${0%/*}/../..
temp=${RUNNER_TEMP:-/tmp} # act may set none
home=$temp-ci-matrix

# Says whether this is a job container. act and container hooks may give no id, but their temporary folders tell.
in_job_container() {
  [ -n "${CI_MATRIX_CONTAINER_ID:-}" ] || [ "$RUNNER_TEMP" = /__w/_temp ] || [ "${ACT:-}:$RUNNER_TEMP" = true:/tmp ]
}

guards_all() { case ${CI_MATRIX_INPUT_GUARD_STEPS:-} in *[Nn][Aa][Mm][Ee][Dd]*) return 1 ;; esac }

# Makes the job's home, or clears the parts of it that an earlier use of the action in this job has set.
make_home() {
  case ${CI_MATRIX_HOME:-} in
  "$home" | "$temp"/ci-matrix-home-*) home=$CI_MATRIX_HOME ;; # the job has used the action before
  *)
    # What an earlier job's container left as root may not be ours to remove. RUNNER_TEMP is the last resort.
    { rm -rf "$home".old-* "$home" || mv "$home" "$home.old-$$" || [ ! -e "$home" ]; } 2>/dev/null &&
      mkdir "$home" 2>/dev/null || home=$(mktemp -d "$temp/ci-matrix-home-XXXXXX") || return
    ;;
  esac
  for part in inputs lib guards-all failed; do rm -rf "${home:?}/$part"; done
  mkdir -p "$home/bin" "$home/guarded-shells" "$home/inputs" "$home/lib/ci_matrix" "$home/seen" "$home/running" "$home/steps"
}

# Copies the runner side into the home, since the action's own folder may be in the workspace, which checkout empties.
copy_agent() {
  if [ -f "$action/ci_matrix.zip" ]; then
    cp "$action/ci_matrix.zip" "$home/lib"
  else
    for part in __init__.py core vendors agent; do
      cp -R "$action/ci_matrix/$part" "$home/lib/ci_matrix" || return
    done
  fi
}

# Saves the action's inputs as files, since preflight may have to wait for a later step to install Python.
save_inputs() {
  for name in $(env | sed -n 's/^\(CI_MATRIX_INPUT_[A-Z_]*\)=.*/\1/p') \
    CI_MATRIX_MATRIX CI_MATRIX_CHECK_RUN_ID CI_MATRIX_CONTAINER_ID CI_MATRIX_TARGET; do
    eval "printf %s \"\${$name:-}\"" >"$home/inputs/$name" || return
  done
  if guards_all; then touch "$home/guards-all" || return; fi
  if in_job_container; then touch "$home/in-container"; fi
}

# Copies the launcher to $1 in one move, since this very step may have come through the program that is replaced.
add_program() { cp "$action/ci_matrix/agent/launcher.sh" "$home/new" && chmod 755 "$home/new" && mv "$home/new" "$home/$1"; }

# Adds our programs, and tries one: a shell that cannot start, as on a `noexec` mount, would fail every later step.
add_programs() {
  add_program lib/launcher && add_program bin/ci-matrix && add_program bin/ci-matrix-sh || return
  "$home/bin/ci-matrix-sh" -c : || return
  guards_all || return 0
  add_shells
}

# Adds our shells, but `bash` only where there is a real one: the runner and scripts would choose any that is on PATH.
add_shells() {
  add_program guarded-shells/sh && add_program guarded-shells/nice || return
  if command -v bash >/dev/null; then add_program guarded-shells/bash; fi
}

# Lets later steps find our programs, by PATH or by links. docs/action.md says what each way leaves as it is.
put_in_reach() {
  [ ! -e "$home/on-path" ] || { guards_all && ! in_job_container; } || return 0
  if ! in_job_container; then
    add_to_github_path
  elif ! link_programs; then
    add_shells || return # even under `named`, since they keep `ci-matrix` on PATH
    if has_github_path; then add_to_github_path; else add_to_path_variable; fi
  fi
}

link_programs() {
  set -- "$home"/bin/ci-matrix*
  if guards_all; then set -- "$@" "$home/guarded-shells/sh" "$home/guarded-shells/nice"; fi
  "$home/lib/launcher" link "$@"
}

# Says whether an earlier step has added to PATH, by the files of theirs that the runner keeps.
has_github_path() {
  for file in "${GITHUB_PATH%/*}"/add_path_*; do [ ! -s "$file" ] || return 0; done
  return 1
}

add_to_github_path() {
  echo "$home/bin" >>"$GITHUB_PATH"
  if [ -e "$home/guarded-shells/sh" ]; then echo "$home/guarded-shells" >>"$GITHUB_PATH"; fi
  touch "$home/on-path"
}

add_to_path_variable() { echo "PATH=$home/guarded-shells:$home/bin:$PATH" >>"$GITHUB_ENV" && touch "$home/on-path"; }

# A rendered job fetches the action into a folder of the workspace, which its own steps should not meet.
if [ "${CI_MATRIX_CLEAR:-}" = .ci-matrix ]; then trap 'rm -rf "$GITHUB_WORKSPACE/.ci-matrix"' EXIT; fi

if make_home && copy_agent && save_inputs && add_programs && put_in_reach; then
  echo "CI_MATRIX_HOME=$home" >>"$GITHUB_ENV"
  [ -n "${CI_MATRIX_SETTINGS_FILE:-}" ] || echo "CI_MATRIX_SETTINGS_FILE=$home/settings.json" >>"$GITHUB_ENV"
  [ -n "${CI_MATRIX_METRICS_FILE:-}" ] || echo "CI_MATRIX_METRICS_FILE=$home/metrics.json" >>"$GITHUB_ENV"
  "$home/bin/ci-matrix" start
else
  problem="ci-matrix could not be set up in the runner's work folder, so nothing is checked or guarded."
  echo "::warning title=ci-matrix::$problem Check that the folder has free space, and may hold programs."
  echo "$problem" >>"$GITHUB_STEP_SUMMARY"
  echo "verdict=unknown" >>"$GITHUB_OUTPUT"
  exit 0
fi
