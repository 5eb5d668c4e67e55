#!/bin/sh
# Every program that ci-matrix puts on a job's PATH is a copy of this file, and acts by its name:
#
#   guarded-shells/bash, sh   run a step's script under the guard, and pass any other call to the real shell
#   bin/ci-matrix             the agent: `guard`, `finish`, the action's `start` and the runner's `hook`
#   bin/ci-matrix-sh          the shell that GitHub gives a step that names none
#
# It is plain sh, so that steps still run while there is no Python. Its variables start with `_cm_`, since
# setting one that the step has exported would change it for the step.

_cm_home=${0%/*/*}
_cm_stop_job=78 # as in job.py: no crash of Python exits with this
_cm_agent='import sys; sys.path.insert(0, sys.argv.pop(1)); from ci_matrix.agent.__main__ import run; run()'

in_job_container() { [ -e "$_cm_home/in-container" ] || [ "${RUNNER_TEMP:-}" = /__w/_temp ]; }

is_hooks() { case ${_cm_home##*/} in ci-matrix-hook*) ;; *) return 1 ;; esac }

warn() {
  echo "::warning title=ci-matrix::$1"
  echo "$1" 2>/dev/null >>"${GITHUB_STEP_SUMMARY:-/dev/null}"
}

# --- The step's own environment ---

# Sets _cm_path to $1 without our folders, and _cm_bin to the one that holds `ci-matrix`.
# _cm_is_extended says that a step has added a folder since ours were added.
split_path() {
  _cm_rest=$1: _cm_path='' _cm_bin='' _cm_is_extended=''
  while [ -n "$_cm_rest" ]; do
    _cm_folder=${_cm_rest%%:*} _cm_rest=${_cm_rest#*:}
    case $_cm_folder in
    */guarded-shells) ;;
    "${RUNNER_TEMP:-}"/ci-matrix*/bin) _cm_bin=$_cm_folder: ;;
    *) _cm_path=$_cm_path$_cm_folder: && continue ;;
    esac
    [ -z "$_cm_path" ] || _cm_is_extended=yes
  done
  _cm_path=${_cm_path%:}
}

# Without our shells on PATH, those that a script starts are not wrapped again. Where an image sets no PATH, the runner
# leaves nothing else on it, and the engine's default is given back.
leave_path() {
  split_path "$PATH"
  PATH=$_cm_bin${_cm_path:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}
}

# Once anything is in GITHUB_PATH, the runner replaces the PATH that a job in a container has set with the image's.
# That is undone here, unless the job has added a folder itself, and so would have lost its PATH without us.
restore_path() {
  leave_path
  _cm_wanted=${CI_MATRIX_PATH:-}
  in_job_container && [ -z "$_cm_is_extended" ] || return 0
  [ -n "$_cm_wanted" ] || _cm_wanted=$(jobs_path)
  [ -z "$_cm_wanted" ] || { _cm_kept=$_cm_bin && split_path "$_cm_wanted" && PATH=$_cm_kept$_cm_path; }
}

# Prints the PATH that was set last: as setup.sh found it, or by any step through GITHUB_ENV, whose files stay.
jobs_path() {
  command -p ls -tr "${RUNNER_TEMP:-}/ci-matrix-path" "${GITHUB_ENV%/*}"/set_env_* | while IFS='' read -r _cm_file; do
    _cm_end=''
    while IFS='' read -r _cm_line || [ -n "$_cm_line" ]; do
      if [ -n "$_cm_end" ]; then
        if [ "$_cm_line" = "$_cm_end" ]; then _cm_end=''; elif [ "$_cm_name" = PATH ]; then printf '%s\n' "$_cm_line"; fi
      else
        case ${_cm_line%%=*} in
        PATH) printf '%s\n' "${_cm_line#*=}" ;;
        *'<<'*) _cm_name=${_cm_line%%<<*} _cm_end=${_cm_line#*<<} ;; # a value on lines of its own
        esac
      fi
    done <"$_cm_file"
  done | command -p tail -n 1
} 2>/dev/null

# The runner's steps on the host ignore SIGPIPE, so that `tool | head` passes under pipefail. Python cannot tell.
note_sigpipe() {
  while read -r _cm_name _cm_mask; do
    case $_cm_name$_cm_mask in SigIgn:*[13579bdf]???) export CI_MATRIX_IGNORE_SIGPIPE=1 ;; esac
  done <"/proc/$$/status"
} 2>/dev/null

# Replaces this process with the command. dash has dropped the variables whose names it cannot hold, such as
# `my-flag` and bash's exported functions, so they are taken from what the kernel was given.
become() {
  _cm_dropped=$(
    exec 2>/dev/null
    LC_ALL=C command -p sed -z -n "/^[A-Za-z_][A-Za-z0-9_]*=/d; /=/!d; s/'/'\\\\''/g; s/.*/'&' /p" "/proc/$$/environ" |
      command -p tr -d '\0'
  )
  [ -n "$_cm_dropped" ] || exec "$@"
  eval "exec /usr/bin/env -- $_cm_dropped \"\$@\""
}

# The runner's user could not clear what root has written here in a container, such as the values to mask.
hand_back() {
  ! in_job_container || command -p chown -hR "$(command -p stat -c %u:%g "$_cm_home/..")" "${_cm_home%/*}"/ci-matrix*
} 2>/dev/null

# On the host, the runner's signals must reach the command. In a container there are none to pass on.
run_step() {
  in_job_container || become "$@"
  (become "$@")
  exit
}

# --- Python ---

real_python() {
  "$1" -IS -c 'import json, os, sys; assert sys.version_info >= (3, 8); print(os.path.realpath(sys.executable))' \
    </dev/null 2>/dev/null
}

# It should outlast the job, whose steps may delete a virtual environment or have conda replace its Python. So the
# system's comes first, and links are followed. The name `interpreter` keeps the guard clear of `pkill python`.
find_python() {
  _cm_python=$_cm_home/lib/interpreter
  "$_cm_python" -IS -c '' </dev/null 2>/dev/null && return
  for _cm_name in /usr/bin/python3 python3 python /opt/conda/bin/python \
    python3.15 python3.14 python3.13 python3.12 python3.11 python3.10 python3.9 python3.8; do
    _cm_found=$(real_python "$_cm_name") || continue
    command -p ln -sf "$_cm_found" "$_cm_python" 2>/dev/null || _cm_python=$_cm_found
    return 0
  done
  return 1
}

agent() { "$_cm_python" -IS -c "$_cm_agent" "$_cm_home/lib" "$@"; }

# Runs preflight, if the job's inputs still wait for it. $1 says from where: `action`, `step` or `finish`.
# It fails where the guard cannot run, and _cm_cause then has the word that step_scripts.py explains.
start_agent() {
  _cm_cause=read-only && [ -w "$_cm_home" ] || return
  _cm_cause=no-python && find_python || return
  if [ -d "$_cm_home/inputs" ]; then
    if [ -f "$_cm_home/lib/ci_matrix.zip" ]; then
      "$_cm_python" -IS -m zipfile -e "$_cm_home/lib/ci_matrix.zip" "$_cm_home/lib"
    fi
    if is_hooks; then agent hook-step; else agent start "$1"; fi </dev/null
    _cm_code=$?
    command -p rm -rf "$_cm_home/inputs"
    [ "$_cm_code" != "$_cm_stop_job" ] || exit 1
    if [ "$_cm_code" != 0 ]; then
      warn "Preflight itself failed, so the machine may not have been checked, and the steps run unguarded."
      : >"$_cm_home/failed"
    fi
  fi
  _cm_cause=failed && [ ! -e "$_cm_home/failed" ]
}

# The least record that says why there is no more in it. Without Python, the hashes in its name are left as zeros.
finish_without_agent() {
  _cm_message="no step was guarded, and the machine was not checked: there was no working Python 3.8 or later"
  warn "ci-matrix: $_cm_message. Add python3 to the image."
  case ${CI_MATRIX_JOB_STATUS:-} in
  success) _cm_verdict=passed ;; failure) _cm_verdict=failed ;; cancelled) _cm_verdict=cancelled ;; *) _cm_verdict=unknown ;;
  esac
  _cm_file=${GITHUB_WORKFLOW_REF#*/*/} _cm_check_run=$(cat "$_cm_home/inputs/CI_MATRIX_CHECK_RUN_ID")
  _cm_matrix=$(cat "$_cm_home/inputs/CI_MATRIX_MATRIX")
  mkdir -p "$_cm_home/artifact" && cat >"$_cm_home/artifact/record.json" <<END || return
{"schema": 1, "stage": "final", "verdict": "$_cm_verdict", "runner": $(json_text "${RUNNER_NAME:-}"),
 "recorded_at": "$(date -u +%Y-%m-%dT%H:%M:%SZ)",
 "job": {"repository": $(json_text "${GITHUB_REPOSITORY:-}"), "workflow_file": $(json_text "${_cm_file%@*}"),
  "id": $(json_text "${GITHUB_JOB:-}"), "matrix": ${_cm_matrix:-null}, "run_id": ${GITHUB_RUN_ID:-null},
  "attempt": ${GITHUB_RUN_ATTEMPT:-null}, "check_run_id": ${_cm_check_run:-null}},
 "unguarded": [{"rule": "unguarded-step", "level": "warning", "verdict": "unknown", "message": "$_cm_message"}]}
END
  _cm_job=${_cm_check_run:+job$_cm_check_run}
  _cm_job=${_cm_job:-x$(head -c 8 /proc/sys/kernel/random/uuid)}
  {
    echo "artifact=ci-matrix.final.$_cm_verdict.job-00000000.00000000.${GITHUB_RUN_ATTEMPT:-1}.$_cm_job"
    echo "path=$_cm_home/artifact"
  } >>"$GITHUB_OUTPUT"
}

json_text() { printf '"%s"' "$(printf %s "$1" | sed 's/["\\]/\\&/g')"; }

# --- Steps ---

# Sets _cm_script to the name of the file in which the runner has put the step's script. Any other call has none.
find_script() {
  _cm_script=''
  for _cm_word; do
    case $_cm_word in
    *"${RUNNER_TEMP:-}"/????????-????-????-????-????????????*)
      _cm_script=${_cm_word#*"${RUNNER_TEMP:-}"/} && _cm_script=${_cm_script%%[!0-9a-f-]*}
      ;;
    */act/workflow/*) _cm_script=${_cm_word##*/} ;;
    esac
  done
  [ -n "$_cm_script" ]
}

# Notes that the step came by here: with $1, why it ran unguarded.
note_step() { [ -z "$_cm_script" ] || echo "${1:-}" >"$_cm_home/seen/$_cm_script"; } 2>/dev/null

is_switched_off() {
  _cm_cause=off
  case ${CI_MATRIX_GUARD:-} in [Oo][Ff][Ff]) ;; *) return 1 ;; esac
}

# Takes the guard's own arguments: its flags, `--` and the command.
guard() {
  note_step
  if ! is_switched_off && start_agent step; then
    note_sigpipe
    run_step "$_cm_python" -IS -c "$_cm_agent" "$_cm_home/lib" guard "$@"
  fi
  while :; do
    case ${1:-} in --) shift && break ;; --*=* | --verbose) shift ;; --*) shift 2 ;; *) break ;; esac
  done
  run_unguarded "$_cm_cause" "$@"
}

run_unguarded() {
  note_step "$1"
  shift
  run_step "$@"
}

# The name of a shell, and its arguments.
wrap_shell() {
  find_script "$@" || { leave_path && become "$@"; }
  # A JavaScript action may download a script to a file that is named like a step's.
  case $(command -p readlink "/proc/$PPID/exe" 2>/dev/null) in */node) note_step && leave_path && become "$@" ;; esac
  restore_path
  if command -p grep -qsE '^[^#]*ci[-_]matrix +guard ' "${RUNNER_TEMP:-}/$_cm_script"*; then
    run_unguarded own-guard "$@"
  fi
  [ -e "$_cm_home/guards-all" ] || run_unguarded not-named "$@"
  guard -- "$@"
}

run_command() {
  case ${1:-} in
  guard)
    shift
    if find_script "$@"; then restore_path; else leave_path; fi
    guard "$@"
    ;;
  start)
    start_agent action || {
      [ "$_cm_cause" != no-python ] || warn "There is no Python 3.8 or later here yet. Steps run unguarded until one \
has installed it, and the machine is checked then."
      echo "verdict=unknown" >>"$GITHUB_OUTPUT"
    }
    exit 0
    ;;
  finish)
    leave_path
    if start_agent finish; then agent "$@"; else finish_without_agent; fi
    exit 0
    ;;
  *) leave_path && find_python && become "$_cm_python" -IS -c "$_cm_agent" "$_cm_home/lib" "$@" ;;
  esac
}

trap hand_back EXIT
case ${0##*/} in
ci-matrix) run_command "$@" ;;
ci-matrix-sh)
  leave_path
  if in_job_container || ! command -v bash >/dev/null; then become sh "$@"; else become bash "$@"; fi
  ;;
*) wrap_shell "${0##*/}" "$@" ;;
esac
