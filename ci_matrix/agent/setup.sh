#!/bin/sh
# The action's step: puts `ci-matrix` on the job's PATH, and runs preflight.
# Plain sh, since an image may have neither bash nor Python. Only preflight's own decision fails it.

package=${0%/*}/..
home=$RUNNER_TEMP/ci-matrix
STOP_JOB=78 # as in start.py: no crash of Python exits with this

warn() { echo "::warning title=ci-matrix::$1"; }

make_home() {
  if [ "${CI_MATRIX_HOME:-}" != "$home" ]; then
    # The runner cannot clear what an earlier job's container wrote here as root.
    rm -rf "$home" 2>/dev/null || { home=$home-$(id -u) && rm -rf "$home"; }
  fi
  mkdir -p "$home/bin" &&
    echo "$home/bin" >>"$GITHUB_PATH" &&
    echo "CI_MATRIX_HOME=$home" >>"$GITHUB_ENV" &&
    { [ -n "${CI_MATRIX_SETTINGS_FILE:-}" ] || echo "CI_MATRIX_SETTINGS_FILE=$home/settings.json" >>"$GITHUB_ENV"; }
}

write_program() { printf '%s\n' "$2" >"$home/bin/$1" && chmod +x "$home/bin/$1"; }

# act gives no container id, and container hooks need not. Their temporary folders tell.
in_job_container() {
  [ -n "${CI_MATRIX_CONTAINER_ID:-}" ] || [ "$RUNNER_TEMP" = /__w/_temp ] || [ "${ACT:-}:$RUNNER_TEMP" = true:/tmp ]
}

# The shell that GitHub gives a step that names none.
write_default_shell() {
  if in_job_container || ! command -v bash >/dev/null; then shell="sh"; else shell=bash; fi
  write_program ci-matrix-sh "#!/bin/sh
exec $shell \"\$@\""
}

# Stands in for the guard where that cannot run, so that the steps still do.
write_passthrough() {
  # shellcheck disable=SC2016
  write_program ci-matrix '#!/bin/sh
[ "$1" = guard ] || exit 0
while [ $# -gt 0 ] && [ "$1" != -- ]; do shift; done
shift
exec "$@"'
}

# It must outlast the job, whose steps may delete a virtual environment or have conda replace its Python.
# So the system's comes first, and links are followed to the real file.
find_python() {
  for name in /usr/bin/python3 python3 python /opt/conda/bin/python \
    python3.14 python3.13 python3.12 python3.11 python3.10 python3.9 python3.8; do
    "$name" -IS -c 'import json, os, sys; assert sys.version_info >= (3, 8); print(os.path.realpath(sys.executable))' \
      2>/dev/null && return
  done
  return 1
}

# A copy, since the action's own folder may be in the workspace, which checkout empties. The link's
# name keeps the guard clear of the `pkill python` with which many jobs tidy up.
copy_agent() {
  rm -rf "${home:?}/lib" && mkdir -p "$home/lib/ci_matrix" &&
    cp -R "$package/__init__.py" "$package/core" "$package/vendors" "$package/agent" "$home/lib/ci_matrix" &&
    ln -s "$python" "$home/lib/interpreter"
}

# Both sh and Python. Python starts it where a first line can name it, since sh would drop variables
# such as `my-flag`. -IS keeps the job's PYTHONPATH and packages out.
write_launcher() {
  first_line="#!$home/lib/interpreter -IS"
  case $home in *[[:space:]]*) first_line='#!/bin/sh' ;; esac
  [ ${#first_line} -lt 127 ] || first_line='#!/bin/sh'
  write_program ci-matrix "$first_line
'''exec' \"\${0%/*}/../lib/interpreter\" -IS \"\$0\" \"\$@\"
'''
import os, runpy, sys
sys.path.insert(0, os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), 'lib'))
runpy.run_module('ci_matrix.agent', run_name='__main__')"
}

if ! { make_home && write_default_shell && write_passthrough; }; then
  warn "RUNNER_TEMP cannot be written, so guarded steps will not find their shell. Check the runner's free space."
fi
if ! python=$(find_python); then
  warn "There is no Python 3.8 or later here, so nothing is checked and the steps run unguarded. Add python3 to the image."
  echo "verdict=unknown" >>"$GITHUB_OUTPUT"
  exit 0
fi

export CI_MATRIX_HOME="$home"
if in_job_container; then export CI_MATRIX_IN_CONTAINER=1; fi
if copy_agent && write_launcher; then
  "$home/bin/ci-matrix" start
else
  warn "ci-matrix could not be copied to RUNNER_TEMP, so the steps run unguarded. Check the runner's free space."
  write_passthrough
  "$python" -BIS -c 'import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module("ci_matrix.agent", run_name="__main__")' \
    "$package/.." start
fi

case $? in
0) ;;
"$STOP_JOB") exit 1 ;;
*)
  warn "Preflight itself failed, so the machine may not have been checked, and the steps run unguarded."
  write_passthrough
  echo "verdict=unknown" >>"$GITHUB_OUTPUT"
  exit 0
  ;;
esac
