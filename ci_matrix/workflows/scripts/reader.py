"""Reads a job's scripts in order, and gathers the images that they build and start and the packages that they install.

It follows a step into the repository's own scripts, into `bash -c`, and into containers and Dockerfiles.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from ci_matrix.project.dockerfile import built_stage, fill_variables
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.registry import shows_compat
from ci_matrix.workflows.scripts.calls import (
    UNSEEN_VARIABLES,
    Call,
    ReadFile,
    absolute_path,
    output_of,
    parse_arguments,
)
from ci_matrix.workflows.scripts.docker import DockerBuild, DockerCommand, DockerRun, DockerTag, docker_commands
from ci_matrix.workflows.scripts.environments import COMPAT, MAY_REMOVE, TESTS_RUN, UNREAD, activated_by, environment_of
from ci_matrix.workflows.scripts.installers import ACTIVE, CONDA, Install, installs_of, pip_config_after
from ci_matrix.workflows.scripts.package_files import UNKNOWN_TEXT, USER_PIP_CONFIG
from ci_matrix.workflows.scripts.shell import (
    NOT_UNDERSTOOD,
    Effort,
    ExitStatus,
    Printed,
    Shell,
    TooLongError,
    whole_text,
)

WORKSPACE = "/github/workspace"  # it stands for the job's workspace, wherever the runner keeps that

_DEEPEST_SCRIPT = 6
_SHELLS = ("bash", "sh", "zsh", "dash")
# What follows one of these runs on another machine, whose driver is not the runner's.
_REMOTE = re.compile(r"ssh|sshpass|pdsh|clush|kubectl|oc|srun|sbatch|salloc|bsub|qsub|gcloud|aws|az|sky|modal|ansible")
_ONLY_PRINTS = ("echo", "printf", "cat", "tee", "grep", "which", "type", "command", "man")
_MAY_INSTALL = re.compile(r"torch|\b(?:pip3?|uv|conda|(?:micro)?mamba)\b|\b(?:PIP|UV)_")
_REMOVING_WORDS = {"uninstall", "remove", "rm", "venv", "virtualenv", "create"}
_LINE_EDITORS = {"sed": "-e|--expression", "perl": "-[eIM]"}  # with their options that take a value
# Such as vLLM's use_existing_torch.py.
_EDITS_REQUIREMENTS = re.compile(r"(?!.*test).{0,200}(?:torch|requirements)[\w-]{0,100}\.py")
_TESTS = re.compile(
    r"(?:\S{0,200}/)?(?:(?:python[\d.]{0,9} -m |uv run )?(?:pytest|unittest|torchrun|deepspeed|accelerate launch)"
    r"|python[\d.]{0,9} (?:\S{0,200}[/_])?(?:test|bench|train|eval)\S{0,200}\.py|make test\S{0,50})(?: (?!--version)|$)"
)
_DEVICE_VARIABLE = re.compile("GPU|DEVICE|RUNTIME", re.IGNORECASE)
_LAUNCHER = re.compile(r"(?:^|[ /])(?:torchrun|deepspeed|accelerate launch|torch\.distributed\.(?:run|launch))(?: |$)")
# Programs that move files, ask servers or tidy up, and never use a device.
_HOUSEKEEPING = re.compile(
    r"echo|printf|cat|tee|grep|sed|awk|cut|sort|head|tail|tr|wc|jq|ls|find|du|df|pwd|date|env|whoami|hostname|uname|sleep"
    r"|mkdir|cp|mv|rm|ln|touch|chmod|chown|tar|zip|unzip|g(?:un)?zip|rsync|scp|curl|wget|git|gh|aws|apt|apt-get|p?kill"
)


class Work(IntEnum):
    """The most that a job's commands say of its use of a device."""

    HOUSEKEEPING = 0
    PROGRAMS = 1  # any of which may use one
    TESTS = 2
    LAUNCHER = 3  # a program that starts a process for each device


def runs_pytest(words: Sequence[str]) -> bool:
    """Says whether a command starts pytest: as its program, as a module, or by a tool's `run`, as `uv run` does."""
    names = [posixpath.basename(word) for word in words]
    place = next((place for place, name in enumerate(names) if name in ("pytest", "py.test")), None)
    if place is None or "--version" in names:
        return False
    is_run_by_a_tool = names[1:2] == ["run"] and not {"install", "add"} & set(names[:place])
    return place == 0 or names[place - 1] == "-m" or is_run_by_a_tool


@dataclass(frozen=True)
class _Written:
    """A file that a script has written."""

    text: str | None  # None is what only the run can tell
    conditions: frozenset[str]  # those that it was written under
    is_only_text: bool  # where they do not hold, the file has the same text or does not exist


@dataclass(frozen=True)
class Build:
    """An image that a script builds, or gives another name."""

    base: str
    installs: tuple[Install, ...] = ()
    files: Mapping[str, _Written] = field(default_factory=dict, compare=False)  # those that its commands write


@dataclass(frozen=True, eq=False)
class Container:
    """A container that a script starts."""

    image: str
    options: str
    conditions: Sequence[str]  # those that it is started under, and that only the run can decide
    doubt: str | None  # why it may not be started
    installs: list[Install]
    file: str | None  # the script, if it is not the step's own
    step: Node | None


class ScriptReader:
    """Reads the scripts of one job. What it finds gathers in its public attributes."""

    def __init__(self, read_file: ReadFile, checkouts: Mapping[str, str] | None = None) -> None:
        """`checkouts` lead from folders on the runner to the repository's root, `.`, or to another's, `..`."""
        self.installs: list[Install] = []  # where the steps themselves run
        self.containers: list[Container] = []
        self.builds: dict[str, Build] = {}  # by tag
        self.appended: dict[str, list[Printed]] = {}  # to GitHub's files, by a name such as GITHUB_ENV
        self.step: Node | None = None  # where the script that is being read is written
        self.reads_dockerfiles = True  # without their instructions, a build has only its tag and its base
        self.read_file = read_file
        self.written: dict[str, _Written] = {}  # the runner's files that scripts have changed
        self.named: dict[str, tuple[_Machine, Mapping[str, str]]] = {}  # running containers, with their variables
        self.editor: str | None = None  # a program that may have changed the requirements files
        self.runs_pytest = False  # where the steps themselves run
        self.work = Work.HOUSEKEEPING
        self.programs: set[str] = set()  # those that surely run
        self._host = _Machine(self, {"/": "/", **(checkouts or {WORKSPACE: "."})}, self.installs)

    def read(
        self, script: str | list[str], variables: Mapping[str, str], folder: str = "", conditions: Sequence[str] = ()
    ) -> None:
        """Follows one step: a script, or the words of a single command."""
        known = {"GITHUB_WORKSPACE": WORKSPACE, **variables, "PWD": absolute_path(WORKSPACE, folder)}
        known_containers = len(self.containers)
        shell = Shell(self._host, known, conditions, Effort())
        try:
            if startup_file := known.get("BASH_ENV"):
                shell.run_words(["source", startup_file])
            if isinstance(script, str):
                shell.follow(script)
            else:
                shell.run_words(script)
        except (TooLongError, RecursionError):
            self.work = max(self.work, Work.PROGRAMS)
            for installs in (self.installs, *(each.installs for each in self.containers[known_containers:])):
                installs.append(UNREAD)


@dataclass(eq=False)
class _Machine:
    """The runner, a container, or an image that is being built. It runs the programs that a shell calls."""

    job: ScriptReader
    mounts: Mapping[str, str]  # from a path here to one in the repository, or to an absolute one on the runner
    installs: list[Install] = field(default_factory=list)
    own_files: dict[str, _Written] = field(default_factory=dict)  # those that are written outside its mounts
    conditions: tuple[str, ...] = ()  # those that it was started under

    def run(self, call: Call, shell: Shell) -> ExitStatus:
        call = call.unwrapped()
        if (environment := activated_by(call)) is not None:
            shell.export(ACTIVE, environment)
            return ExitStatus.LIKELY
        if call.program in CONDA and list(call.words[1:4]) == ["env", "config", "vars"]:
            # They are set wherever that environment is activated, in this step or a later one.
            shell.export(UNSEEN_VARIABLES, "$")
            self.write("$GITHUB_ENV", [Printed(None, call.conditions)], call.conditions, appends=True)
        if status := self._run_script(call, shell):
            return status
        self.job.work = max(self.job.work, _work_of(call))
        self.job.programs.update([] if call.conditions else [call.program])
        if shows_compat(" ".join([*call.words, call.variables.get("LD_LIBRARY_PATH", "")])):
            self.installs += [] if COMPAT in self.installs else [COMPAT]
        output = output_of(call, shell.stdin, lambda path: self.text(call.absolute(path), call.conditions))
        if list(call.words) == ["git", "rev-parse", "--show-toplevel"]:
            output = self._checkout_of(call.folder)
        shell.print(output)
        self._change_files(call, shell.stdin)
        if output is None and call.program not in _ONLY_PRINTS and not _REMOTE.fullmatch(call.program):
            self._run_tool(call, shell)
        return ExitStatus.LIKELY

    def note_not_understood(self, script: str) -> None:
        if _MAY_INSTALL.search(script):
            self.installs.append(UNREAD)

    # Scripts

    def _run_script(self, call: Call, shell: Shell) -> ExitStatus | None:
        """Follows a call of a shell or of a script. Returns None for any other, and for one that cannot be read."""
        name, *arguments = call.words
        if shell.depth >= _DEEPEST_SCRIPT:
            return None
        if call.program in _SHELLS:
            return self._run_shell(call, shell)
        if name in ("source", ".") and arguments:
            path = call.absolute(arguments[0])
            text = self.text(path, call.conditions)
            if text is not None:
                return shell.source(text, path, self._file(path, shell), arguments[1:])
            # One from elsewhere, such as a vendor's, sets no variable of the job's own.
            if self._checkout_of(path) or arguments[0].startswith("<("):
                shell.forget_variables()
        text = self.text(call.absolute(name), call.conditions) if "/" in name else None
        if text is not None and (name.endswith(".sh") or re.match(r"#![^\n]*sh\b", text)):
            return self._run_file(call, shell, name, arguments)
        return None

    def _run_shell(self, call: Call, shell: Shell) -> ExitStatus | None:
        words = [
            re.sub(r"^\+(?=[a-zA-Z]+$)", "-", word) if index < 5 else word for index, word in enumerate(call.words)
        ]
        given = parse_arguments(words[1:], "-[oO]|--(?:rc|init-)file", until_operand=True)
        first, *rest = given.operands or ["-"]
        if given.has("-n"):
            return ExitStatus.LIKELY
        if given.has("-c"):
            return shell.child(self, call.variables, call.conditions).follow(first, rest[1:])
        if first != "-" and not given.has("-s"):
            return self._run_file(call, shell, first, rest)
        child = shell.child(self, call.variables, call.conditions)
        child.stdin = None
        return child.follow(shell.stdin, given.operands) if shell.stdin else None

    def _run_file(self, call: Call, shell: Shell, name: str, arguments: Sequence[str]) -> ExitStatus | None:
        path = call.absolute(name)
        text = self.text(path, call.conditions)
        if text is None:
            return None
        child = shell.child(self, {**call.variables, "0": path, "BASH_SOURCE": path}, call.conditions)
        child.file = self._file(path, shell)
        return child.follow(text, arguments)

    # Installers

    def _run_tool(self, call: Call, shell: Shell) -> None:
        def read(path: str) -> str | None:
            if path in ("-", "/dev/stdin"):
                return shell.stdin
            return self.text(call.absolute(path), call.conditions, if_unknown=UNKNOWN_TEXT)

        self.job.editor = next(filter(_EDITS_REQUIREMENTS.fullmatch, call.words[:2]), self.job.editor)
        if commands := docker_commands(call, read):
            for command in commands:
                self._run_docker(command, call, shell)
        elif (config := pip_config_after(call, read)) is not None:
            self._store(call.absolute(USER_PIP_CONFIG), config, call.conditions)
        else:
            self.job.runs_pytest |= self.installs is self.job.installs and runs_pytest(call.words)
            if self.installs and _REMOVING_WORDS.intersection(call.words[:5]):
                self.installs.append(MAY_REMOVE)
            if installs := list(installs_of(call, read)):
                self.installs += self._placed(installs, call, shell)
            if self.installs and not self._doubt(call) and _TESTS.match(" ".join(call.words[:3])):
                self.installs.append(TESTS_RUN)

    def _placed(self, installs: Iterable[Install], call: Call, shell: Shell) -> Iterator[Install]:
        """Yields a call's installs with where each is written, where it goes, and whether it surely runs."""
        environment, doubt_of_call = environment_of(call), self._doubt(call)
        for install in installs:
            doubt = install.doubt or doubt_of_call
            if install.file and self.job.editor:
                doubt = doubt or f"{self.job.editor} may have changed {install.file}"
            yield replace(
                install,
                doubt=doubt,
                unresolved=(*install.unresolved, *call.conditions),
                file=self._file(call.absolute(install.file), shell) if install.file else shell.file,
                step=self.job.step,
                environment=install.environment or environment,
            )

    def _doubt(self, call: Call) -> str | None:
        return _doubt_of([condition for condition in call.conditions if condition not in self.conditions])

    # Containers

    def _run_docker(self, command: DockerCommand, call: Call, shell: Shell) -> None:
        builds = self.job.builds
        if isinstance(command, DockerBuild):
            self._build(command, call, shell)
        elif isinstance(command, DockerTag):
            builds[command.tag] = builds.get(command.source, Build(command.source))
        elif not command.is_exec:
            self._run_inside(command, call, shell, *self._start(command, call, shell))
        elif command.subject in self.job.named:
            self._run_inside(command, call, shell, *self.job.named[command.subject])

    def _start(self, run: DockerRun, call: Call, shell: Shell) -> tuple[_Machine, Mapping[str, str]]:
        """Returns a new container, and its variables."""
        mounts: dict[str, str] = {}
        for source, *destinations in (volume.split(":") for volume in run.values("-v", "--volume")):
            mounts |= self._mounted(call.absolute(source), destinations[0]) if destinations else {}
        files = dict(self.job.builds.get(run.subject, Build("")).files)
        machine = _Machine(self.job, mounts, [], files, call.conditions)
        # `${GPU_FLAG:-}` comes out empty here, but an action or the runner may have set it.
        unset = [f"${name}" for name in call.taken_as_unset if _DEVICE_VARIABLE.search(name)]
        options, doubt = " ".join([*run.options, *unset]), run.doubt or _doubt_of(call.conditions)
        self.job.containers.append(
            Container(run.subject, options, call.conditions, doubt, machine.installs, shell.file, self.job.step)
        )
        # The image's own working folder is not known. It is taken to be where the repository is mounted.
        return machine, {"PWD": next((path for path, to in mounts.items() if not to.startswith("/")), "/")}

    def _run_inside(
        self, run: DockerRun, call: Call, shell: Shell, machine: _Machine, variables: Mapping[str, str]
    ) -> None:
        passed = run.variables(call.variables, lambda path: self.text(call.absolute(path), call.conditions))
        folder = absolute_path(variables["PWD"], "".join(run.values("-w", "--workdir")[-1:]))
        variables = {**variables, **passed, "PWD": folder}
        self.job.named.update(dict.fromkeys(run.values("--name"), (machine, variables)))
        if words := [word for word in run.values("--entrypoint") if word] + list(run.command):
            shell.effort.spend(len(words) // 20)  # each container that it is handed into reads the command again
            shell.child(machine, variables, call.conditions).run_words(words)

    def _build(self, build: DockerBuild, call: Call, shell: Shell) -> None:
        path = call.absolute(build.file)
        text = shell.stdin if build.file == "-" else self.text(path, call.conditions)
        stage = built_stage(text or "", build.arguments, build.target)
        parent = self.job.builds.get(stage.base, Build(stage.base))
        mounts: dict[str, str] = {}
        image = _Machine(self.job, mounts, list(parent.installs), dict(parent.files))
        folder = "/"
        for keyword, rest, variables in stage.instructions if self.job.reads_dockerfiles else ():
            if keyword == "run":
                child = shell.child(image, {**variables, "PWD": folder}, ())
                child.file, child.stdin = shell.file if build.file == "-" else self._file(path, shell), None
                child.follow(rest, ())
                continue
            *sources, last = [word for word in fill_variables(rest, variables).split() if word[:2] != "--"] or [""]
            if keyword == "workdir":
                folder = absolute_path(folder, last)
            for source in sources if keyword in ("copy", "add") and "--from" not in rest else ():
                # Whether the source is a file or a folder is not known, so both readings are kept.
                for destination in (posixpath.join(last, posixpath.basename(source)), last):
                    copied = call.absolute(posixpath.join(build.context, source))
                    mounts |= self._mounted(copied, absolute_path(folder, destination))
        if stage.base:
            built = Build(parent.base, tuple(image.installs), image.own_files)
            self.job.builds.update(dict.fromkeys(build.tags or [""], built))

    # Files

    def text(self, path: str, conditions: tuple[str, ...], if_unknown: str | None = None) -> str | None:
        """Returns a file as the scripts have left it, or else as the repository has it.

        `if_unknown` is for a reader that can do without the file, and so cannot take it that it was written.
        """
        outside = self._on_runner(path)
        written = self.job.written.get(outside) if outside else self.own_files.get(path)
        if not written:
            return self.job.read_file(outside) if outside and _is_in_repository(outside) else None
        is_there = written.conditions <= set(conditions) or (written.is_only_text and if_unknown is None)
        return written.text if is_there and written.text is not None else if_unknown

    def write(self, path: str, output: Sequence[Printed], conditions: tuple[str, ...], *, appends: bool) -> None:
        if channel := re.fullmatch(r"\$\{?(GITHUB_\w+)\}?", path):
            self.job.appended.setdefault(channel[1], []).extend(output)
            return
        before = (self.text(path, conditions, if_unknown=UNKNOWN_TEXT) if appends else None) or ""
        text = whole_text(output, conditions)
        is_known = text is not None and before != UNKNOWN_TEXT and len(before) < 100_000
        self._store(path, before + (text or "") if is_known else None, conditions)

    def _change_files(self, call: Call, stdin: str | None) -> None:
        programs = call.words if call.program in ("find", "xargs") else [call.program]
        if editor := next((each for each in programs if each in _LINE_EDITORS), None):
            self._edit_files(editor, call)
        if call.program not in ("tee", "cp", "mv"):
            return
        given, conditions = parse_arguments(call.words[1:], ""), call.conditions
        paths = [call.absolute(path) for path in given.operands]
        if call.program == "tee":
            for path in paths:
                self.write(path, [Printed(stdin, conditions)], conditions, appends=given.has("-a", "--append"))
        else:
            for source in paths[:-1]:  # whether the last is a file or a folder is not known, so both readings are kept
                for path in (paths[-1], posixpath.join(paths[-1], posixpath.basename(source))):
                    self._store(path, self.text(source, conditions), conditions)

    def _edit_files(self, editor: str, call: Call) -> None:
        """Notes what `sed -i` or `perl -i` changes. Behind `find` or `xargs`, or with a pattern, that is any file."""
        given = parse_arguments(call.words[1:], _LINE_EDITORS[editor])
        if not given.has("-i", "--in-place"):
            return
        names = given.operands if given.has("-e", "--expression") else given.operands[1:]
        for name in names if call.program == editor else ["*"]:
            if not re.search(r"[*?[$]", name):
                self._store(call.absolute(name), None, call.conditions)
            elif name.startswith("$") or self._checkout_of(call.absolute(name.partition("$")[0])):
                self.job.editor = editor

    def _store(self, path: str, text: str | None, conditions: tuple[str, ...]) -> None:
        outside = self._on_runner(path)
        files, key = (self.job.written, outside) if outside else (self.own_files, path)
        before = files.get(key)
        if before and before.text == text:
            files[key] = before if not before.conditions else replace(before, conditions=frozenset(conditions))
        else:
            is_new = bool(conditions) and not before and self.text(path, ()) is None
            files[key] = _Written(text, frozenset(conditions), is_new)

    def _on_runner(self, path: str) -> str | None:
        """Returns where an absolute path leads: into the repository, or to an absolute path on the runner."""
        for mount in sorted(self.mounts, key=len, reverse=True):
            if f"{path}/".startswith(mount.rstrip("/") + "/"):
                return posixpath.normpath(posixpath.join(self.mounts[mount], path[len(mount) :].lstrip("/")))
        return None

    def _checkout_of(self, folder: str) -> str | None:
        """Returns the root of the repository's checkout that a folder is in."""
        inside = self._on_runner(folder)
        if not inside or not _is_in_repository(inside):
            return None
        return absolute_path(folder, posixpath.relpath("/", f"/{inside}"))

    def _file(self, path: str, shell: Shell) -> str | None:
        """Returns the repository's file at a path, or else the one that the shell is in."""
        outside = self._on_runner(path)
        return outside if outside and _is_in_repository(outside) else shell.file

    def _mounted(self, source: str, destination: str) -> dict[str, str]:
        """Returns the mounts of a container that is given this machine's `source` as its `destination`."""
        below = source.rstrip("/") + "/"
        inner = {path[len(below) :]: to for path, to in self.mounts.items() if path.startswith(below)}
        mounts = {posixpath.join(destination, path): to for path, to in inner.items()}
        own = self._on_runner(source)
        return {**mounts, posixpath.normpath(destination): own} if own else mounts


def _work_of(call: Call) -> Work:
    if _HOUSEKEEPING.fullmatch(call.program):
        return Work.HOUSEKEEPING
    start = " ".join(call.words[:3])
    is_tests = _TESTS.match(start) or runs_pytest(call.words)
    if _LAUNCHER.search(start) and (is_tests or "-m" in call.words[:2]):
        return Work.LAUNCHER
    return Work.TESTS if is_tests else Work.PROGRAMS


def _is_in_repository(path: str) -> bool:
    return not path.startswith(("/", "..")) and "$" not in path


def _doubt_of(conditions: Sequence[str]) -> str | None:
    if NOT_UNDERSTOOD in conditions:
        return NOT_UNDERSTOOD
    return "it stands under a condition that only the run can decide" if conditions else None
