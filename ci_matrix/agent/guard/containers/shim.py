"""Stands in for `docker` and `podman` on a guarded command's PATH, and marks what the command starts through them.

An engine's daemon starts a container, so nothing else ties it to the step. With the mark, the guard can be sure that
it never touches another job's container, or another step's process in a shared one.
"""

from __future__ import annotations

import atexit
import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Mapping, NamedTuple

ENGINES = ("docker", "podman")

_FOLDER_PREFIX = "ci-matrix-engines-"

# It is plain sh, so that the step's `docker` works whatever the step does to its Pythons. A command line that it does
# not understand goes through unchanged. Its variables have a prefix, since `--env user` would pass one of them on.
_SCRIPT = r"""
# Sets `cm_verb_at` to the place of the verb, past the engine's own options, and notes the call.
note_call() {
  cm_verb_at=1 cm_reach=
  while [ $# -gt 0 ]; do
    case $1 in
    container) ;;
    -*=* | -D | --debug | --tls | --tlsverify | -r | --remote | --syslog) cm_reach="$cm_reach$cm_tab$1" ;;
    -*) [ $# -gt 1 ] || return 1; cm_reach="$cm_reach$cm_tab$1$cm_tab$2" cm_verb_at=$((cm_verb_at + 1)); shift ;;
    *) break ;;
    esac
    cm_verb_at=$((cm_verb_at + 1)); shift
  done
  cm_verb=${1:-} cm_user= cm_container=
  case $cm_verb in run | create | exec) shift ;; *) return 1 ;; esac
  while [ "$cm_verb" = exec ] && [ $# -gt 1 ]; do
    case $1 in
    --user | -u | -[dit]u | -[dit][dit]u) cm_user=$2; shift ;;
    --user=* | -u=*) cm_user=${1#*=} ;;
    -u*) cm_user=${1#-u} ;;
    --env | --env-file | --workdir | --detach-keys | -[ew] | -[dit][ew] | -[dit][dit][ew]) shift ;;
    -*) ;;
    *) cm_container=$1; break ;;
    esac
    shift
  done
  cm_settings=
  for cm_name in DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_CERT_PATH DOCKER_TLS_VERIFY \
    CONTAINER_HOST CONTAINER_CONNECTION CONTAINERS_CONF CONTAINERS_STORAGE_CONF; do
    eval "cm_settings=\$cm_settings\${$cm_name+$cm_name=\$$cm_name\$cm_tab}"
  done
  cm_engine=$cm_settings$cm_real$cm_reach
  printf '%s\t%s\t%s\t%s\t%s\n' $$ "$cm_verb" "$cm_user" "$cm_container" "$cm_engine" >>"$cm_calls"
}

if note_call "$@" 2>/dev/null; then
  cm_place=0
  for cm_word; do
    [ $cm_place -gt 0 ] || set --
    cm_place=$((cm_place + 1))
    # A step may mount `$(which docker)` in its container, where this file would be of no use.
    case $cm_word in *"$cm_self"*) cm_word=${cm_word%%"$cm_self"*}$cm_real${cm_word#*"$cm_self"} ;; esac
    set -- "$@" "$cm_word"
    [ $cm_place = "$cm_verb_at" ] || continue
    [ "$cm_verb" = exec ] || set -- "$@" --label "$cm_mark=$$"
    set -- "$@" --env "$cm_mark=1"
    # Podman's service refuses an `exec` that names a variable which is not set.
    [ -z "${PYTHONFAULTHANDLER+set}" ] || set -- "$@" --env PYTHONFAULTHANDLER
    [ -z "${PYTHONUNBUFFERED+set}" ] || set -- "$@" --env PYTHONUNBUFFERED
  done
fi
exec "$cm_real" "$@"
"""


class Call(NamedTuple):
    """One `run`, `create` or `exec` that went through the shim."""

    client: int  # the pid of the engine's client
    verb: str
    user: str  # of an `exec`, if it names one
    container: str  # of an `exec`
    engine: tuple[str, ...]  # the command that reaches the same engine


class Shim:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mark = f"CI_MATRIX_STEP_{os.urandom(8).hex()}"  # the name of a label, and of a variable
        self._log = folder / "calls"
        self._read_to = 0

    def write(self, name: str, real: str) -> None:
        program = self.folder / name
        settings = {"real": real, "self": str(program), "calls": str(self._log), "mark": self.mark, "tab": "\t"}
        lines = "".join(f"cm_{key}={shlex.quote(value)}\n" for key, value in settings.items())
        # dash drops variables whose names it cannot hold, which `--env my.flag` may want. `-p` keeps BASH_ENV out.
        shell = "/bin/bash -p" if Path("/bin/bash").exists() else "/bin/sh"
        program.write_bytes(os.fsencode(f"#!{shell}\n{lines}{_SCRIPT}"))
        program.chmod(0o755)  # last, so that a file cut short by a full disk is never run

    def new_calls(self) -> list[Call]:
        """Those made since this was last asked."""
        if not self._log.exists():
            return []
        with self._log.open("rb") as log:
            log.seek(self._read_to)
            whole_lines = log.read().rpartition(b"\n")[0]
        self._read_to += len(whole_lines) + bool(whole_lines)
        rows = (os.fsdecode(line).split("\t") for line in whole_lines.splitlines())
        return [Call(int(r[0]), r[1], r[2], r[3], ("env", *r[4:])) for r in rows if r[0].isdigit() and len(r) > 4]


def install_shim(environ: Mapping[str, str]) -> tuple[Shim, str] | None:
    """Returns the shim and a PATH that has it, or None where no engine is installed."""
    # An earlier step's shim is still on a PATH that the step has handed on through GITHUB_ENV.
    folders = [folder for folder in environ.get("PATH", "").split(os.pathsep) if f"/{_FOLDER_PREFIX}" not in folder]
    engines = {name: real for name in ENGINES for real in [shutil.which(name, path=os.pathsep.join(folders))] if real}
    if not engines:
        return None
    # In a job it stays until the runner clears it, since a process left in the background may still use it.
    in_job = environ.get("RUNNER_TEMP")
    shim = Shim(Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=in_job)))
    if not in_job:
        atexit.register(shutil.rmtree, shim.folder, ignore_errors=True)
    for name, real in engines.items():
        shim.write(name, str(Path(real).absolute()))
    # As late on PATH as will do, so that whatever came first there still does.
    first = next(at for at, folder in enumerate(folders) if any(shutil.which(name, path=folder) for name in engines))
    return shim, os.pathsep.join([*folders[:first], str(shim.folder), *folders[first:]])
