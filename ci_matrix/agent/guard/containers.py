"""Marks the work that a step starts through `docker` or `podman`, so that `container_watch` can find it.

An engine's daemon starts a container, so nothing else ties it to the step. With the mark, the guard can be sure that
it never touches another job's container, or another step's process in a shared one.

The launcher stands in for the engine's client on PATH, the same in every step. It hands each call to the shim, a script
of the step's own that CI_MATRIX_ENGINE_SHIM names.
"""

from __future__ import annotations

import atexit
import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Iterable, Mapping, NamedTuple

from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.job import ENGINES, JobState, add_program, link_in_container
from ci_matrix.core.findings import Finding, Verdict

_STARTING_VERBS = frozenset(("run", "exec", "up"))
_VARIABLE = "CI_MATRIX_ENGINE_SHIM"

# It is plain sh, so that the step's `docker` works whatever the step does to its Pythons. A command line that it does
# not understand goes through unchanged. Its variables have a prefix, since `--env user` would pass one of them on.
_SCRIPT = r"""
cm_real=$1; shift

# Takes the words after `run`, and says whether no step can `commit` that container, which would keep its variables.
is_thrown_away() {
  cm_is_removed= cm_may_be_value=
  for cm_word; do
    case $cm_word in
    --rm | --rm=true) cm_is_removed=yes cm_may_be_value= ;;
    --detach | --detach=true | -d* | -[it]d* | -[it][it]d*) return 1 ;;
    -*=* | -[it] | -[it][it]) cm_may_be_value= ;;
    -*) cm_may_be_value=yes ;;
    *) [ -n "$cm_may_be_value" ] || break; cm_may_be_value= ;;
    esac
  done
  [ -n "$cm_is_removed" ]
}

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
  cm_dumps=
  if [ "$cm_verb" = exec ] || { [ "$cm_verb" = run ] && is_thrown_away "$@"; }; then cm_dumps=yes; fi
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
    set -- "$@" "$cm_word"
    [ $cm_place = "$cm_verb_at" ] || continue
    if [ "$cm_verb" = exec ]; then set -- "$@" --env "$cm_mark=1"; else set -- "$@" --label "$cm_mark=$$"; fi
    # Podman's service refuses an `exec` that names a variable which is not set.
    [ -z "$cm_dumps" ] || [ -z "${PYTHONFAULTHANDLER+set}" ] || set -- "$@" --env PYTHONFAULTHANDLER
  done
fi
exec "$cm_real" "$@"
"""


class EngineCall(NamedTuple):
    """Describes one `run`, `create` or `exec` that went through the shim."""

    client: int  # the pid of the engine's client
    verb: str
    user: str  # of an `exec`, if it names one
    container: str  # of an `exec`
    engine: tuple[str, ...]  # the command that reaches the same engine


class Shim:
    """Writes the step's script that marks each call of an engine, and reads that script's log of the calls."""

    def __init__(self, folder: Path) -> None:
        self.script = folder / "shim"
        self.mark = f"CI_MATRIX_STEP_{os.urandom(8).hex()}"  # a new container's label, or an `exec`'s variable
        self._log = folder / "calls"
        self._read_to = 0

    def write(self) -> None:
        settings = {"calls": str(self._log), "mark": self.mark, "tab": "\t"}
        lines = "".join(f"cm_{key}={shlex.quote(value)}\n" for key, value in settings.items())
        # dash drops variables whose names it cannot hold, which `--env my.flag` may want. `-p` keeps BASH_ENV out.
        shell = "/bin/bash -p" if Path("/bin/bash").exists() else "/bin/sh"
        self.script.write_bytes(os.fsencode(f"#!{shell}\n{lines}{_SCRIPT}"))
        self.script.chmod(0o755)  # last, so that a file cut short by a full disk is never run

    def new_calls(self) -> list[EngineCall]:
        """Returns the calls that were made since this was last asked."""
        if not self._log.exists():
            return []
        with self._log.open("rb") as log:
            log.seek(self._read_to)
            whole_lines = log.read().rpartition(b"\n")[0]
        self._read_to += len(whole_lines) + bool(whole_lines)
        rows = (os.fsdecode(line).split("\t") for line in whole_lines.splitlines())
        return [EngineCall(int(r[0]), r[1], r[2], r[3], ("env", *r[4:])) for r in rows if r[0].isdigit() and len(r) > 4]


def install_shim(environ: Mapping[str, str], job: JobState | None) -> tuple[Shim, dict[str, str]] | None:
    """Returns the shim and the variables that lead a command to it, or None where no engine is installed."""
    path = environ.get("PATH", "")
    engines = [name for name in ENGINES if shutil.which(name, path=path)]
    if not engines:
        return None
    shim = Shim(Path(tempfile.mkdtemp(prefix="ci-matrix-shim-", dir=job.home if job else None)))
    if not job:  # in a job, a process that was left in the background goes on using it
        atexit.register(shutil.rmtree, shim.script.parent, ignore_errors=True)
    shim.write()
    if job:
        _stand_in_for_job(job, engines)
        return shim, {_VARIABLE: str(shim.script)}
    return shim, {_VARIABLE: str(shim.script), "PATH": _path_with_stand_ins(path, engines)}


def unmarked_work(processes: Iterable[Process], shim: Shim | None) -> list[Finding]:
    """Returns a warning if an engine's client has started work without going through the shim."""
    for client in (process for process in processes if process.name in ENGINES):
        line = procfs.command_line(client.pid)
        if _STARTING_VERBS.intersection(line.split()) and not (shim and shim.mark in line):
            message = f"the guard cannot tell which container is this step's, so {client.name} may have left it running"
            fix = f"use `{client.name} run` or `exec` with no sudo or full path, or remove it in a last step"
            return [Finding.of("unwatched-container", Verdict.WARN, message, fix)]
    return []


def _stand_in_for_job(job: JobState, engines: list[str]) -> None:
    """Puts the stand-ins where the job's PATH already leads, so that PATH stays as it is."""
    for program in (Path(job.home, "bin", name) for name in engines):
        if not program.exists():
            add_program(program)
            link_in_container(program)


def _path_with_stand_ins(path: str, engines: list[str]) -> str:
    """Returns PATH with a folder of stand-ins, whose name is the same in every run, since build caches key on PATH."""
    folder = Path(tempfile.gettempdir(), f"ci-matrix-{os.getuid()}-{'-'.join(engines)}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # its owner would choose what `docker` runs
        return path
    for name in engines:
        add_program(folder / name)
    # As late on PATH as will do, so that whatever came first there still does.
    folders = [each for each in path.split(os.pathsep) if each != str(folder)]
    has_engine = [any(shutil.which(name, path=each) for name in engines) for each in folders]
    first = has_engine.index(True) if any(has_engine) else 0
    return os.pathsep.join([*folders[:first], str(folder), *folders[first:]])
