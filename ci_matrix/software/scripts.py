"""What a job's scripts do: the images that they build and start, and the packages that they install.

It follows a step into the repository's own scripts, into `bash -c`, and into containers and Dockerfiles.
"""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Mapping, Sequence

from ci_matrix.software.compose import compose_commands
from ci_matrix.software.docker_commands import DockerBuild, DockerRun, DockerTag, docker_command
from ci_matrix.software.dockerfile import built_stage
from ci_matrix.software.installer_files import ReadFile
from ci_matrix.software.installs import TESTS_RUN, Install, installs_of, pip_setting
from ci_matrix.software.shell import Command, Functions, arguments_of, follow
from ci_matrix.software.shell_words import fill_variables
from ci_matrix.software.virtual_environments import ACTIVE, activated_by, environment_of

WORKSPACE = "/github/workspace"  # it stands for the job's workspace, wherever the runner keeps that
MAY_NOT_RUN = "it stands under a condition that only the run can decide"

# A script with none of these is not worth following, and most have none.
_WORTH_READING = re.compile(
    r"docker|podman|nerdctl|pip|uv |conda|mamba|GITHUB_[EO]|sh\b|\./|source |<<|sed -|torch|eval|activate"
)
_MAY_RUN_TESTS = re.compile("test|bench|train")
_SHELLS = ("bash", "sh", "zsh")
_WRAPPERS = re.compile(r"sudo|env|time|timeout|exec|nohup|retry\S*|-.*|\d\w*|\w+=.*")
# What follows one of these runs on another machine, whose driver is not the runner's.
_REMOTE = re.compile(r"ssh|sshpass|pdsh|clush|kubectl|oc|srun|sbatch|salloc|bsub|qsub|gcloud|aws|az|sky|modal|ansible")
# Such as vLLM's use_existing_torch.py.
_EDITS_REQUIREMENTS = re.compile(r"(?!.*test).{0,200}(?:torch|requirements)[\w-]{0,100}\.py")
_TESTS = re.compile(
    r"(?:\S{0,200}/)?(?:(?:python[\d.]{0,9} -m |uv run )?(?:pytest|unittest|torchrun|deepspeed|accelerate launch)"
    r"|python[\d.]{0,9} (?:\S{0,200}[/_])?(?:test|bench|train|eval)\S{0,200}\.py|make test\S{0,50})(?: (?!--version)|$)"
)
_DEVICE_VARIABLE = re.compile(r"(?<!\S)\$\{(\w{0,40}(?:GPU|DEVICE|RUNTIME)\w{0,40}):?[-+]", re.IGNORECASE)
_HOME = re.compile(r"^(?:~|\$HOME|\$\{HOME\})(?=/|$)")
_HERE = re.compile(r"\$\(pwd\)|`pwd`|\$PWD\b|\$\{PWD\}")
_SCRIPT_FOLDER = re.compile(r"\$\((?:cd |dirname|realpath|readlink).{0,200}(?:\$0|BASH_SOURCE|\$\{0\}).{0,100}\)")
_FILE_CONTENT = re.compile(
    r"""\$\((?:(?:cat |< ?|jq -c '?\.'? )"?(?P<file>[\w./-]{1,200})"?"""
    r"""|cat <<-? ?['"]?(?P<mark>\w{1,40})['"]?\n(?P<text>[^$]{0,5000}?)\n\s{0,40}(?P=mark)\s{0,40})\)"""
)
_LONGEST_FILLED, _MOST_FILLED = 20_000, 10
_DEEPEST_SCRIPT, _MOST_COMMANDS = 6, 50_000
_PATH_MAX = 4096  # no file has a longer path, so nothing is lost by cutting one


@dataclass(frozen=True)
class Build:
    """An image that a script builds, or gives another name."""

    base: str
    installs: tuple[Install, ...] = ()


@dataclass(eq=False)
class Container:
    """One that a script starts."""

    image: str
    options: str
    conditions: Sequence[str]
    file: str | None  # the script, if it is not the step's own
    installs: list[Install] = field(default_factory=list)


@dataclass(frozen=True)
class _Shell:
    """Where commands run."""

    variables: dict[str, str]
    folder: str
    mounts: Mapping[str, str]  # from a path there to one in the repository
    installs: list[Install]
    conditions: tuple[str, ...] = ()
    file: str | None = None
    depth: int = 0

    def absolute(self, path: str) -> str:
        path = _HERE.sub(lambda _: self.folder, _HOME.sub("/root", path))
        own = next((m for m, to in self.mounts.items() if self.file and to == "."), None)
        if own and _SCRIPT_FOLDER.match(path):
            path = posixpath.join(own, self.in_repository(path) or "")
        return posixpath.normpath(posixpath.join(self.folder, path))

    def in_repository(self, path: str) -> str | None:
        if self.file and _SCRIPT_FOLDER.match(path):
            return posixpath.normpath(_SCRIPT_FOLDER.sub(lambda _: posixpath.dirname(f"./{self.file}"), path, 1))
        path = self.absolute(path)
        mount = max((m for m in self.mounts if f"{path}/".startswith(m.rstrip("/") + "/")), key=len, default=None)
        if mount is None or "$" in path:
            return None
        return posixpath.normpath(posixpath.join(self.mounts[mount], posixpath.relpath(path, mount)))

    def mounted(self, source: str, destination: str) -> dict[str, str]:
        """The mounts of a container that is given this shell's `source` as its `destination`."""
        below = self.absolute(source).rstrip("/") + "/"
        mounts = {
            posixpath.join(destination, m[len(below) :]): to for m, to in self.mounts.items() if m.startswith(below)
        }
        own = self.in_repository(source)
        return {**mounts, posixpath.normpath(destination): own} if own else mounts


class ScriptReader:
    """Reads the scripts of one job in order. What it finds gathers in its public attributes."""

    def __init__(self, read_file: ReadFile, parse_yaml: Callable[[str], Any] = lambda _: None) -> None:
        """`parse_yaml` is for Compose files, since the standard library has no reader for them."""
        self.checkouts: dict[str, str] = {WORKSPACE: "."}  # where the repository lies on the runner
        self.installs: list[Install] = []  # where the steps themselves run
        self.containers: list[Container] = []
        self.builds: dict[str, Build] = {}  # by tag
        self.appended: dict[str, list[tuple[str, bool]]] = {}  # to files such as $GITHUB_ENV, and whether surely
        self.reads_dockerfiles = True  # without their instructions, a build has only its tag and its base
        self._read_file, self._parse_yaml = read_file, parse_yaml
        self._written: dict[str, str] = {}
        self._named: dict[str, _Shell] = {}
        self._functions: Functions = {}
        self._settings: dict[str, str] = {}
        self._commands = 0
        self._editor: str | None = None  # a program that may have changed the requirements files

    def is_worth_reading(self, script: str) -> bool:
        """Where tests run matters only once something has been installed."""
        return bool(_WORTH_READING.search(script) or (self.installs and _MAY_RUN_TESTS.search(script)))

    def read(self, script: str, variables: Mapping[str, str], folder: str = "", conditions: Sequence[str] = ()) -> None:
        self._functions = {}
        self._follow(script, self._step_shell(variables, folder, conditions))

    def build(self, build: DockerBuild) -> None:
        self._build(build, self._step_shell({}, "", ()), None)

    def _step_shell(self, variables: Mapping[str, str], folder: str, conditions: Sequence[str]) -> _Shell:
        known = {"GITHUB_WORKSPACE": WORKSPACE, **self._settings, **variables}
        return _Shell(known, posixpath.join(WORKSPACE, folder), self.checkouts, self.installs, tuple(conditions))

    def _follow(self, script: str, shell: _Shell) -> None:
        if shell.depth > _DEEPEST_SCRIPT or (shell.depth and self._commands > _MOST_COMMANDS):
            return
        self._commands += script.count("\n") + 1
        folders = [shell.folder] * 2
        for command in follow(script, shell.variables, self._functions):
            name, *arguments = command.words
            self._commands += 1
            if name == "popd" or (name == "cd" and arguments == ["-"]):
                folders.append(folders[-2])
            elif name in ("cd", "pushd"):
                folder = replace(shell, folder=folders[-1]).absolute("".join(arguments[-1:]) or "$HOME")
                folders.append(folder[:_PATH_MAX])
            else:
                conditions = (*shell.conditions, *command.conditions)
                self._run(command, replace(shell, folder=folders[-1], conditions=conditions, depth=shell.depth + 1))

    def _run(self, command: Command, shell: _Shell) -> None:
        words = [self._with_files(word, shell) if "$(" in word else word for word in command.words]
        command = replace(command, words=words)
        if _REMOTE.fullmatch(posixpath.basename(_unwrapped(words)[0])):
            return
        self._editor = next(filter(_EDITS_REQUIREMENTS.fullmatch, words[:2]), self._editor)
        if words[0] == "eval":
            self._follow(" ".join(words[1:]), shell)
        elif words[0] in ("echo", "printf", "cat", "tee"):
            self._write(command, shell)
        elif words[0] in ("mv", "cp") or (words[0] == "sed" and any(word.startswith("-i") for word in words)):
            self._written[shell.absolute(words[-1])] = ""  # no longer what the repository has
        elif docker := docker_command(words, command.variables):
            self._docker(docker, command, shell)
        elif composed := list(compose_commands(words, command.variables, lambda path: self._yaml(path, shell))):
            for each in composed:
                self._docker(each, command, shell)
        elif (environment := activated_by(words, shell.absolute)) is not None:
            shell.variables[ACTIVE] = environment
        elif setting := pip_setting(words):
            shell.variables.update(setting)
            self._settings.update(setting)
        elif not self._run_script(command, shell):
            self._install(command, shell)
            if shell.installs and not shell.conditions and _TESTS.match(" ".join(_unwrapped(words)[:3])):
                shell.installs.append(TESTS_RUN)

    def _install(self, command: Command, shell: _Shell) -> None:
        for install in installs_of(command.words, command.variables, lambda path: self._text(path, shell)):
            doubt = install.doubt or (MAY_NOT_RUN if shell.conditions else None)
            if install.file and self._editor:
                doubt = doubt or f"{self._editor} may have changed {install.file}"
            placed = replace(
                install,
                doubt=doubt,
                unresolved=(*install.unresolved, *shell.conditions),
                file=(install.file and shell.in_repository(install.file)) or shell.file,
                environment=install.environment or environment_of(command.words, command.variables, shell.absolute),
            )
            shell.installs.append(placed)

    def _write(self, command: Command, shell: _Shell) -> None:
        name, *words = command.words
        words = [word for word in words if not re.fullmatch("-[aen]", word)]
        text = " ".join(words) + "\n" if name == "echo" else command.stdin
        if name == "cat" and len(words) == 1:
            text = self._text(words[0], shell) or None
        if name == "echo" and "-e" in command.words and text:
            text = text.replace("\\n", "\n")
        if name == "printf" and words and words[0].count("%") == words[0].count("%s") == len(words) - 1:
            text = words[0].replace("\\n", "\n") % tuple(words[1:])
        file = "".join(words[-1:]) if name == "tee" else command.output or ""
        if channel := re.fullmatch(r"\$\{?(GITHUB_\w+)\}?", file):
            self.appended.setdefault(channel[1], []).append(("$\n" if text is None else text, not shell.conditions))
        elif file:
            path, text = shell.absolute(file), self._with_files(text or "", shell)
            is_open = shell.conditions and self._written.get(path, text) != text  # branches write different texts
            self._written[path] = "" if is_open else text

    def _with_files(self, text: str, shell: _Shell) -> str:
        """Fills in `$(cat FILE)` and its like, where the file is known."""

        def content(match: re.Match[str]) -> str:
            found = match["text"] if match["mark"] else self._text(match["file"], shell)
            return " ".join(found.split()) if found and len(found) < _LONGEST_FILLED else match[0]

        return _FILE_CONTENT.sub(content, text, _MOST_FILLED) if "$(" in text else text

    def _run_script(self, command: Command, shell: _Shell) -> bool:
        """Follows a command that is a shell or a script, and says whether it was one."""
        words = list(command.words)
        name, *rest = _unwrapped(words)
        is_sourced, is_shell = name in ("source", "."), posixpath.basename(name) in _SHELLS
        variables = shell.variables if is_sourced else dict(command.variables)
        operands = [word for word in rest if not re.fullmatch(r"[-+]-?\w+|pipefail", word)]
        if is_shell and (not operands or any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in rest[:4])):
            self._follow("".join(operands[:1]) or command.stdin or "", replace(shell, variables=variables))
            return True
        path = "".join(operands[:1]) if is_sourced or is_shell else name
        text = self._text(path, shell) if is_sourced or is_shell or "/" in path else None
        if (
            not path
            or text is None
            or not (is_sourced or is_shell or re.match(r"#![^\n]*sh\b", text) or path.endswith(".sh"))
        ):
            return False
        arguments = words[words.index(path) + 1 :]
        variables.update(arguments_of(arguments) if arguments or not is_sourced else {})
        self._follow(text, replace(shell, variables=variables, file=shell.in_repository(path) or shell.file))
        return True

    def _docker(self, docker: DockerRun | DockerBuild | DockerTag, command: Command, shell: _Shell) -> None:
        if isinstance(docker, DockerBuild):
            self._build(docker, shell, command.stdin)
        elif isinstance(docker, DockerTag):
            self.builds[docker.tag] = self.builds.get(docker.source, Build(docker.source))
        elif inside := self._named.get(docker.subject) if docker.is_exec else self._start(docker, command, shell):
            given = (text.partition("=") for text in docker.values("-e", "--env"))
            passed = {name: value if has else command.variables.get(name, f"${name}") for name, has, value in given}
            folder = inside.absolute("".join(docker.values("-w", "--workdir")[-1:]))
            inside = replace(inside, variables={**inside.variables, **passed}, folder=folder)
            self._named.update(dict.fromkeys(docker.values("--name"), inside))
            if words := [*docker.values("--entrypoint"), *docker.command]:
                conditions = () if not docker.is_exec else shell.conditions
                inside = replace(inside, conditions=conditions, file=shell.file, depth=shell.depth)
                self._follow(" ".join(_quoted(word) for word in words) + _heredoc(command.stdin), inside)

    def _start(self, run: DockerRun, command: Command, shell: _Shell) -> _Shell:
        # `${GPU_FLAG:-}` comes out empty here, but an action or the runner may have set it.
        unset = (
            f"${name}" for name in _DEVICE_VARIABLE.findall(" ".join(command.typed)) if name not in command.variables
        )
        container = Container(run.subject, " ".join([*run.options, *unset]), shell.conditions, shell.file)
        self.containers.append(container)
        mounts: dict[str, str] = {}
        for source, destination in re.findall(r"(?m)^([^:\n]+):([^:\n]+)", "\n".join(run.values("-v", "--volume"))):
            mounts.update(shell.mounted(source, _HERE.sub(lambda _: shell.folder, destination)))
        # The image's own working folder is not known. It is taken to be where the repository is mounted.
        return _Shell({}, next(iter(mounts), "/"), mounts, container.installs)

    def _build(self, build: DockerBuild, shell: _Shell, stdin: str | None) -> None:
        text = stdin if build.file == "-" else self._text(build.file, shell)
        stage = built_stage(text or "", build.arguments, build.target)
        mounts: dict[str, str] = {}
        inside = _Shell({}, "/", mounts, [], file=shell.in_repository(build.file) if not stdin else None)
        for keyword, rest, variables in stage.instructions if self.reads_dockerfiles else ():
            *sources, last = [word for word in fill_variables(rest, variables).split() if word[:2] != "--"] or [""]
            if keyword == "workdir":
                inside = replace(inside, folder=inside.absolute(last))
            elif keyword == "run":
                script = re.sub(r"^(?:--\S+\s+)*(<<)?", lambda match: "sh <<" if match[1] else "", rest)
                self._follow(script, replace(inside, variables=dict(variables), depth=0))
            for source in sources if keyword in ("copy", "add") and "--from" not in rest else ():
                # Whether the source is a file or a folder is not known, so both readings are kept.
                for destination in (posixpath.join(last, posixpath.basename(source)), last):
                    mounts.update(shell.mounted(posixpath.join(build.context, source), inside.absolute(destination)))
        if stage.base:
            parent = self.builds.get(stage.base, Build(stage.base))
            self.builds.update(
                dict.fromkeys(build.tags or [""], Build(parent.base, (*parent.installs, *inside.installs)))
            )

    def _yaml(self, path: str, shell: _Shell) -> Any:
        return self._parse_yaml(self._text(path, shell) or "")

    def _text(self, path: str, shell: _Shell) -> str | None:
        written = self._written.get(shell.absolute(path))
        inside = shell.in_repository(path)
        return self._read_file(inside) if written is None and inside and not inside.startswith("..") else written


def _unwrapped(words: Sequence[str]) -> Sequence[str]:
    """A command without what only starts it, such as `sudo` or `timeout 1h`."""
    return words[next((index for index, word in enumerate(words) if not _WRAPPERS.fullmatch(word)), 0) :]


def _quoted(word: str) -> str:
    return "'" + word.replace("'", "'\"'\"'") + "'"


def _heredoc(text: str | None) -> str:
    return f" <<END_OF_INPUT\n{text}END_OF_INPUT" if text else ""
