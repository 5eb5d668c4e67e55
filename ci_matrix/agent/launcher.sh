#!/bin/sh
# ci-matrix's launcher
#
# Every program that ci-matrix gives a job is a copy of this file, and acts by its name:
#
#   guarded-shells/bash, sh, nice   run a step's script under the guard, and pass any other call to the real program
#   bin/docker, podman              pass a call to the real client, in a guarded step through the guard's shim
#   bin/ci-matrix, lib/launcher     the agent: `guard`, `finish`, the action's `start` and the runner's `hook`
#   bin/ci-matrix-sh                the shell that GitHub gives a step that names none; released workflows name it
#
# It is plain sh, so that steps still run while there is no Python. Its variables start with `_cm_`, since
# setting one that the step has exported would change it for the step.

_cm_self=$0
[ ! -L "$0" ] || _cm_self=$(command -p readlink -f "$0")
_cm_home=${_cm_self%/*/*}
_cm_hooks_home=${RUNNER_TEMP:-}-ci-matrix-hook # as in job.py
_cm_stop_job=78                                # as in job.py: no crash of Python exits with this
_cm_agent='import sys; sys.path.insert(0, sys.argv.pop(1)); from ci_matrix.agent.__main__ import run; run()'

has_containers_temp() { [ "${RUNNER_TEMP:-}" = /__w/_temp ] || [ "${ACT:-}:${RUNNER_TEMP:-}" = true:/tmp ]; }

in_job_container() { [ -e "$_cm_home/in-container" ] || has_containers_temp; }

warn() {
  echo "::warning title=ci-matrix::$1"
  echo "$1" 2>/dev/null >>"${GITHUB_STEP_SUMMARY:-/dev/null}"
}

# --- The real programs ---

is_launcher() {
  { read -r _cm_line && [ "$_cm_line" = '#!/bin/sh' ] && read -r _cm_line; } <"$1" &&
    [ "$_cm_line" = "# ci-matrix's launcher" ]
} 2>/dev/null

# Sets _cm_real to the first program of that name that is not ours, and _cm_is_hidden if one of ours comes before it.
# The runner finds a step's shell even where the step's own PATH has none, so the system's folders come last.
find_program() {
  _cm_rest=$PATH:/usr/bin:/bin: _cm_is_hidden=''
  while [ -n "$_cm_rest" ]; do
    _cm_real=${_cm_rest%%:*}/$1 _cm_rest=${_cm_rest#*:}
    [ -f "$_cm_real" ] && [ -x "$_cm_real" ] || continue
    is_launcher "$_cm_real" || return 0
    _cm_is_hidden=yes
  done
  return 1
}

need_program() { find_program "$1" || { echo "$1: command not found" >&2 && exit 127; }; }

# --- Links in a job container ---

# Links the program $1 from a folder on the container's PATH, and fails unless it then comes before the real one.
# A link changes no variable, while any entry in GITHUB_PATH would make the runner drop the job's own PATH there.
# In an image that is committed from the container, the link leads nowhere, and is passed over.
link_program() {
  has_containers_temp || return
  _cm_name=${1##*/}
  case $_cm_name in ci-matrix*) link_in /usr/bin "$1" ;; *) link_in /usr/local/sbin "$1"; link_in /usr/sbin "$1" ;; esac
  _cm_folders=$PATH:
  while [ -n "$_cm_folders" ]; do
    find_program "$_cm_name"
    [ -z "$_cm_is_hidden" ] || return 0
    _cm_folder=${_cm_folders%%:*} _cm_folders=${_cm_folders#*:}
    [ ! -e "$_cm_folder/$_cm_name" ] || return 1
    link_in "$_cm_folder" "$1"
  done
  return 1
}

# Links $2 from the folder $1, unless that is mounted into the container: it is then the host's, and other jobs see it.
link_in() {
  case $1 in /*) [ -d "$1" ] && [ -w "$1" ] && [ ! -e "$1/${2##*/}" ] || return ;; *) return 1 ;; esac
  _cm_place=$(command -p readlink -f "$1")
  while read -r _cm_word _cm_word _cm_word _cm_word _cm_mount _cm_word; do
    case $_cm_place/ in "$_cm_mount"/*) return 1 ;; esac
  done </proc/self/mountinfo
  command -p ln -s "$2" "$1"
} 2>/dev/null

# Links each program, and fails unless steps will find them all.
# bash is never among them, since scripts copy `$(which bash)`, and make it their /bin/sh.
link_programs() {
  _cm_code=0
  for _cm_program; do link_program "$_cm_program" || _cm_code=1; done
  return "$_cm_code"
}

# --- The step's own environment ---

# Takes our shells off PATH again, so that those that a script starts are the real ones.
leave_path() {
  _cm_rest=$PATH: _cm_path=''
  while [ -n "$_cm_rest" ]; do
    case ${_cm_rest%%:*} in */guarded-shells) ;; *) _cm_path=$_cm_path${_cm_rest%%:*}: ;; esac
    _cm_rest=${_cm_rest#*:}
  done
  PATH=${_cm_path%:}
}

# Gives the job its own BASH_ENV back, where ours has replaced it.
restore_bash_env() { case ${BASH_ENV:-} in *ci-matrix*/bash-env) [ ! -r "$BASH_ENV" ] || . "$BASH_ENV" ;; esac }

# Adds our folders to GITHUB_PATH once a step has written to it, in a container without our links. The runner then
# forgets the PATH that had them, so this costs the job nothing more. The last line comes first on PATH.
stay_on_path() {
  [ -e "${CI_MATRIX_HOME:-}/on-path" ] && [ -s "${GITHUB_PATH:-}" ] || return 0
  _cm_added=$(command -p cat "$GITHUB_PATH")
  printf '%s\n' "$CI_MATRIX_HOME/bin" "$_cm_added" "$CI_MATRIX_HOME/guarded-shells" >"$GITHUB_PATH"
} 2>/dev/null

# Tells the guard if SIGPIPE is ignored, which Python cannot see for itself.
# The runner's steps on the host ignore it, so that `tool | head` passes under pipefail.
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

# Gives our files in a container to the runner's user, who could not clear what root has written.
hand_back() {
  ! in_job_container || command -p chown -hR "$(command -p stat -c %u:%g "${RUNNER_TEMP:-}")" \
    "${RUNNER_TEMP:-}"-ci-matrix* "${RUNNER_TEMP:-}"/ci-matrix*
} 2>/dev/null

# Runs the command, and exits with its code. On the host it replaces this process, since the runner's signals must
# reach it. In a container there are none to pass on, and this shell stays to tidy up.
run_step() {
  in_job_container || become "$@"
  exec 9>&2 2>/dev/null # or this shell would tell of a signal that ends the command
  (exec 2>&9 9>&- && become "$@")
  _cm_code=$?
  stay_on_path
  exit "$_cm_code"
}

# --- Python ---

# Prints the real path of the Python $1, and fails unless it works and is 3.8 or later.
real_python() {
  "$1" -IS -c 'import json, os, sys; assert sys.version_info >= (3, 8); print(os.path.realpath(sys.executable))' \
    </dev/null 2>/dev/null
}

# Sets _cm_python to a Python for the agent. It should outlast the job, whose steps may delete a virtual environment or
# have conda replace its Python. So the system's comes first, and links are followed.
# The name `interpreter` keeps the guard clear of `pkill python`.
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
# It fails where the guard cannot run, and _cm_cause then has the word that steps.py explains.
start_agent() {
  _cm_cause=read-only && [ -w "$_cm_home" ] || return
  _cm_cause=no-python && find_python || return
  if [ -d "$_cm_home/inputs" ]; then
    if [ -f "$_cm_home/lib/ci_matrix.zip" ]; then
      "$_cm_python" -IS -m zipfile -e "$_cm_home/lib/ci_matrix.zip" "$_cm_home/lib"
    fi
    if [ "$_cm_home" -ef "$_cm_hooks_home" ]; then agent hook-step; else agent start "$1"; fi </dev/null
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

# Writes a short run record that says why nothing was checked. Without Python, the hashes in its name are zeros.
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

# Runs a command under the guard, or unguarded where that is off or cannot run. It takes flags, `--` and the command.
guard() {
  note_step
  if ! is_switched_off && start_agent step; then
    note_sigpipe
    run_step "$_cm_python" -IS -c "$_cm_agent" "$_cm_home/lib" guard "$@"
  fi
  while :; do
    case ${1:-} in --) shift && break ;; --*=* | --verbose | --resume-tests) shift ;; --*) shift 2 ;; *) break ;; esac
  done
  run_unguarded "$_cm_cause" "$@"
}

# Notes the cause $1, and runs the rest as the step's command.
run_unguarded() {
  note_step "$1"
  shift
  run_step "$@"
}

# Sets _cm_home for a step that has not come by yet. The action's settings win over the hook's.
choose_home() {
  for _cm_place in "${CI_MATRIX_HOME:-}" "$_cm_hooks_home"; do
    [ ! -e "$_cm_place/seen/$_cm_script" ] || return 1
  done
  for _cm_place in "${CI_MATRIX_HOME:-}" "$_cm_hooks_home"; do
    [ ! -e "$_cm_place/guards-all" ] || { _cm_home=$_cm_place && return; }
  done
  [ -d "${CI_MATRIX_HOME:-}/seen" ] && _cm_home=$CI_MATRIX_HOME
}

# Runs the real shell with its arguments: under the guard if they name a step's script that is to be guarded.
wrap_shell() {
  find_script "$@" && choose_home || become "$@"
  # A JavaScript action may download a script to a file that is named like a step's.
  case $(command -p readlink "/proc/$PPID/exe" 2>/dev/null) in */node) note_step && become "$@" ;; esac
  if command -p grep -qsE '^[^#]*ci[-_]matrix +guard ' "${RUNNER_TEMP:-}/$_cm_script"*; then
    run_unguarded own-guard "$@"
  fi
  [ -e "$_cm_home/guards-all" ] || run_unguarded not-named "$@"
  guard -- "$@"
}

# Acts as the shell named $1. A shell's messages begin with the name by which it was called, so that name is kept.
stand_in_for_shell() {
  _cm_name=$1 && shift
  [ "$_cm_name ${1:-} ${2:-}" != 'nice -n 0' ] || [ $# -lt 3 ] || { shift 2 && wrap_shell "$@"; }
  need_program "$_cm_name"
  if [ -z "$_cm_is_hidden" ] && command -v "$_cm_name" >/dev/null; then
    wrap_shell "$_cm_name" "$@"
  elif [ $# = 2 ] && [ "$1" = -c ] && [ "$_cm_name" != nice ]; then
    wrap_shell "$_cm_real" "$@" "$_cm_name"
  fi
  wrap_shell "$_cm_real" "$@"
}

# Acts as docker or podman. The real client's path replaces ours in the arguments, since a step may mount
# `$(which docker)` in its container, where this file would be of no use.
stand_in_for_engine() {
  need_program "${_cm_self##*/}"
  for _cm_word; do
    shift
    case $_cm_word in *"$0"*) _cm_word=${_cm_word%%"$0"*}$_cm_real${_cm_word#*"$0"} ;; esac
    set -- "$@" "$_cm_word"
  done
  [ -x "${CI_MATRIX_ENGINE_SHIM:-}" ] || become "$_cm_real" "$@"
  become "$CI_MATRIX_ENGINE_SHIM" "$_cm_real" "$@"
}

# Acts as `ci-matrix`.
run_command() {
  case ${1:-} in
  guard)
    shift
    find_script "$@"
    guard "$@"
    ;;
  step) shift && wrap_shell "$@" ;; # from bash_env.sh
  link) shift && link_programs "$@" ;;
  start)
    start_agent action || {
      [ "$_cm_cause" != no-python ] || warn "There is no Python 3.8 or later here yet. Steps run unguarded until one \
has installed it, and the machine is checked then."
      echo "verdict=unknown" >>"$GITHUB_OUTPUT"
    }
    exit 0
    ;;
  finish)
    if start_agent finish; then agent "$@"; else finish_without_agent; fi
    exit 0
    ;;
  *) find_python && become "$_cm_python" -IS -c "$_cm_agent" "$_cm_home/lib" "$@" ;;
  esac
}

trap hand_back EXIT
leave_path
restore_bash_env
case ${_cm_self##*/} in
sh | bash | nice) stand_in_for_shell "${_cm_self##*/}" "$@" ;;
docker | podman) stand_in_for_engine "$@" ;;
ci-matrix-sh) if in_job_container || ! command -v bash >/dev/null; then become sh "$@"; else become bash "$@"; fi ;;
*) run_command "$@" ;;
esac
