"""A program's call: its wrappers, its options, and what the simple text tools would print."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

ReadFile = Callable[[str], str | None]

# A made-up variable, which says that a command that cannot be read may have set others. It is inherited as they are.
UNSEEN_VARIABLES = "(unseen)"

_PATH_MAX = 4096  # no file has a longer path, so nothing is lost by cutting one
_HOME = re.compile(r"^(?:~|\$HOME|\$\{HOME\})(?=/|$)")
# Programs that only start another: their options that take a value, and how many operands come before the command.
_WRAPPERS = {
    "sudo": ("-[CDgpRTUu]|--(?:user|group|chdir|prompt)", 0),
    "env": ("-[uC]|--(?:unset|chdir)", 0),
    "timeout": ("-[sk]|--(?:signal|kill-after)", 1),
    "time": ("-[fo]|--(?:format|output)", 0),
    "nice": ("-n|--adjustment", 0),
    "ionice": ("-[cn]", 0),
    "stdbuf": ("-[ioe]", 0),
    "exec": ("-a", 0),
    "flock": ("-[wE]|--timeout", 1),
    "taskset": ("", 1),
    "numactl": ("-[NmC]", 0),
    "xvfb-run": ("-[ns]", 0),
    **dict.fromkeys(("nohup", "setsid", "unbuffer", "chronic"), ("", 0)),
}


@dataclass(frozen=True)
class Call:
    """A program with its expanded arguments."""

    words: Sequence[str]
    variables: Mapping[str, str]  # those that the program gets
    conditions: tuple[str, ...] = ()  # those that it stands under, and that only the run can decide
    taken_as_unset: Sequence[str] = ()  # variables in its words whose defaults were used

    @cached_property
    def program(self) -> str:
        return posixpath.basename(self.words[0])

    @property
    def folder(self) -> str:
        return self.variables.get("PWD", "$PWD")

    def absolute(self, path: str) -> str:
        return absolute_path(self.folder, path)

    def in_folder(self, path: str) -> Call:
        return replace(self, variables={**self.variables, "PWD": self.absolute(path)})

    def unwrapped(self) -> Call:
        """Returns the call without what only starts it, such as `sudo -u ci`, `env A=1` or `timeout 1h`."""
        call = self
        for _ in range(len(_WRAPPERS)):
            inner = call._wrapped()
            if not inner or not inner.words:
                break
            call = inner
        return call

    def _wrapped(self) -> Call | None:
        if self.program.startswith("retry"):
            first = next((index for index, word in enumerate(self.words) if index and not re.match(r"[-\d]", word)), 0)
            return replace(self, words=self.words[first:]) if first else None
        if self.program not in _WRAPPERS:
            return None
        with_value, operands = _WRAPPERS[self.program]
        given = parse_arguments(self.words[1:], with_value, until_operand=True)
        words, variables = given.operands[operands:], dict(self.variables)
        if self.program == "env":
            kept = {"PWD"} if given.has("-i", "--ignore-environment") else variables.keys()
            variables = {name: variables[name] for name in variables.keys() & kept - {*given.values("-u", "--unset")}}
        count = next((index for index, word in enumerate(words) if not re.match(r"\w+=", word)), len(words))
        variables.update(word.partition("=")[::2] for word in words[:count])
        folder = given.last("--chdir", "-C" if self.program == "env" else "-D")
        return replace(self, words=words[count:], variables=variables).in_folder(folder)


def absolute_path(folder: str, path: str) -> str:
    """Returns a path from the root. One that starts with an unknown part may be absolute already, and stays."""
    path = _HOME.sub("/root", path)
    return posixpath.normpath(path if path.startswith("$") else posixpath.join(folder, path))[:_PATH_MAX]


# Options


@dataclass
class Arguments:
    options: list[tuple[str, str]] = field(default_factory=list)  # each with its value, which a switch lacks
    operands: list[str] = field(default_factory=list)

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    def last(self, *names: str) -> str:
        return "".join(self.values(*names)[-1:])

    def has(self, *names: str) -> bool:
        return bool(self.values(*names))


def parse_arguments(words: Sequence[str], with_value: str, *, until_operand: bool = False) -> Arguments:
    """Returns a command's options and operands. `with_value` is a pattern for the options that take a value.

    Short options can be joined to each other and to their value, as in `-qUr FILE` and `-rFILE`.
    """
    parsed, rest = Arguments(), iter(words)
    for word in rest:
        if word == "--":
            parsed.operands += rest
        elif word.startswith("--"):
            name, has_value, value = word.partition("=")
            takes_next = not has_value and re.fullmatch(with_value, name)
            parsed.options.append((name, next(rest, "") if takes_next else value))
        elif word.startswith("-") and word != "-":
            for position, letter in enumerate(word[1:], 2):
                if re.fullmatch(with_value, f"-{letter}"):
                    parsed.options.append((f"-{letter}", word[position:].removeprefix("=") or next(rest, "")))
                    break
                parsed.options.append((f"-{letter}", ""))
        else:
            parsed.operands += [word, *rest] if until_operand else [word]
    return parsed


def split_at_verb(words: Sequence[str], verbs: Collection[str], with_value: str) -> tuple[list[str], str, list[str]]:
    """Returns a tool's global options, its verb, and the verb's arguments. The verb is empty unless it is in `verbs`.

    An option that `with_value` does not know is taken to have a value, unless the verb follows it.
    """
    options: list[str] = []
    for index, word in enumerate(words):
        is_open = bool(options) and options[-1].startswith("-") and "=" not in options[-1]
        if is_open and (re.fullmatch(with_value, options[-1]) or not (word in verbs or word.startswith(("-", "$")))):
            options[-1] += f"={word}"
        elif word in verbs:
            return options, word, list(words[index + 1 :])
        elif word.startswith(("-", "$")):
            options.append(word)
        else:
            break
    return options, "", []


# Text tools


def output_of(call: Call, stdin: str | None, read_file: ReadFile) -> str | None:
    """Returns what `echo`, `cat`, `dirname` and their like print, or None where only the run can tell."""
    match [call.program, *call.words[1:]]:
        case ["echo", *words]:
            return _echoed(words)
        case ["printf", template, *words]:
            return _formatted(template, words)
        case ["cat"] | ["cat", "-"] | ["tee", *_]:
            return stdin
        case ["cat", *paths]:
            texts = [read_file(path) for path in paths]
            return None if None in texts else "".join(text or "" for text in texts)
        case ["jq", "-c", ".", path]:
            text = read_file(path)
            return text and " ".join(text.split()) + "\n"
        case ["tr" | "cut" | "sed", *_] as words:
            return _filtered(words, stdin) if stdin is not None and "$" not in stdin else None
    printed = _path_printed(call)
    return None if printed is None or "$" in printed else f"{printed}\n"


def _echoed(words: Sequence[str]) -> str:
    count = next((index for index, word in enumerate(words) if not re.fullmatch("-[neE]+", word)), len(words))
    flags, text = "".join(words[:count]), " ".join(words[count:])
    return (_unescaped(text) if "e" in flags else text) + ("" if "n" in flags else "\n")


def _formatted(template: str, words: Sequence[str]) -> str | None:
    """Returns what `printf` prints. It uses the template again while arguments are left."""
    places = template.count("%")
    if places != template.count("%s") or len(template) * len(words) > 100_000:
        return None
    if not places:
        return _unescaped(template)
    padded = [*words, *[""] * places]
    starts = range(0, len(words) or 1, places)
    return "".join(_unescaped(template) % tuple(padded[start : start + places]) for start in starts)


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _filtered(words: Sequence[str], text: str) -> str | None:
    """Follows the usual ways from 12.8.1 to the 128 of an index: `cut -d. -f1,2`, and `tr -d .` or `sed 's/\\.//'`."""
    match words:
        case ["tr", "-d", letters] if not re.search(r"[-[\\$]", letters):
            return text.translate(str.maketrans("", "", letters))
        case ["sed", r"s/\.//" | r"s/\.//g" as script]:
            return "".join(line.replace(".", "", -1 if script.endswith("g") else 1) for line in text.splitlines(True))
        case ["cut", *arguments]:
            given = parse_arguments(arguments, "-[df]")
            sign, wanted = given.last("-d"), {"1": 1, "1,2": 2, "1-2": 2}.get(given.last("-f"))
            if sign and wanted and not given.operands:
                return "".join(sign.join(line.split(sign)[:wanted]) + "\n" for line in text.splitlines())
    return None


def _path_printed(call: Call) -> str | None:
    match [call.program, *(word for word in call.words[1:] if word != "--")]:
        case ["pwd", *_]:
            return call.folder
        case ["dirname", path]:
            return posixpath.dirname(path.rstrip("/")) or "." if "$" not in path else None
        case ["basename", path]:
            return posixpath.basename(path.rstrip("/"))
        case ["realpath", path] | ["readlink", "-f" | "-e" | "-m", path]:
            return call.absolute(path)
    return None
