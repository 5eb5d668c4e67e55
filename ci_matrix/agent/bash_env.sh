# Hands a step's bash to the launcher, in a job container, where BASH_ENV names this file.
# Any other bash gets the job's own BASH_ENV, as it would have. launcher.sh reads this file too, so it is plain sh.
# shellcheck shell=bash

# Gives the job its own BASH_ENV back. Until the hook has read that from the engine, the value in the container's
# first process stands for it.
_cm_restore_bash_env() {
  _cm_own=$BASH_ENV.own
  unset BASH_ENV
  if [ -e "$_cm_own" ]; then
    . "$_cm_own"
  elif [ "${RUNNER_TEMP:-}" = /__w/_temp ]; then
    _cm_own=$(command -p tr '\0' '\n' </proc/1/environ | command -p sed -n 's/^BASH_ENV=//p')
    [ -z "$_cm_own" ] || export BASH_ENV="$_cm_own"
  fi
}

# Replaces this bash with the launcher if it runs a step's script.
# A login shell stays: it has read its profile by now, and would read it again under the guard.
_cm_hand_over_step() {
  ! shopt -q login_shell || return 0
  while IFS='' read -r -d '' _cm_word; do set -- "$@" "$_cm_word"; done <"/proc/$$/cmdline"
  shift
  case $* in
  *"${RUNNER_TEMP:-}"/????????-????-????-????-????????????*) exec "$_cm_launcher" step "$BASH" "$@" 2>&9 9>&- ;;
  esac
}

# Under `bash -x`, nothing of this is traced.
{
  _cm_launcher=${BASH_ENV%/*}/lib/launcher
  _cm_restore_bash_env
  if [ -z "${_cm_self:-}" ]; then
    [ ! -x "$_cm_launcher" ] || _cm_hand_over_step
    case ${BASH_ENV:-} in "~/"*) _cm_own=$HOME${BASH_ENV#"~"} ;; *) eval "_cm_own=\"${BASH_ENV:-}\"" ;; esac
    case $_cm_own in /*) ;; *) _cm_own=./$_cm_own ;; esac
  else
    _cm_own=''
  fi
  unset -f _cm_restore_bash_env _cm_hand_over_step
  unset _cm_launcher _cm_word
  [ -f "$_cm_own" ] || return 0
} 9>&2 2>/dev/null
. "$_cm_own"
