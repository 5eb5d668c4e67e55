"""Gets the plug-in into the command's pytest, by a folder on PYTHONPATH whose `sitecustomize` loads it.

Python's own view is put right by that file. But a script sees the variable too, and where it was unset, may now act
otherwise. So the first use of it in the step's scripts decides how the folder is added, if at all.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from ci_matrix.agent import pytest_plugin
from ci_matrix.agent.guard import patterns
from ci_matrix.agent.pytest_plugin.journal import SETTINGS_VARIABLE, PluginSettings
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import read_text, write_all
from ci_matrix.vendors.registry import VENDORS

SITE_FOLDER = str(Path(pytest_plugin.__file__).with_name("ci-matrix-site"))

# The ways to use the variable. Were it unset, `lib:$PYTHONPATH` would have an empty entry, `lib${PYTHONPATH:+:...}`
# would not, and a script that asks whether it is set would take another course.
_USES = r"""(?x)
    (?P<asks> \$\{PYTHONPATH:?[-=](?!\}|""|'') | -[nzv]\s+"?(?:\$\{?)?PYTHONPATH\b | \bPYTHONPATH\s*\?=
            | \bifn?def\s+PYTHONPATH\b | [\w.]*setdefault\(\s*["']PYTHONPATH\b )
  | (?P<leaves_no_entry> \$\{PYTHONPATH:?\+ | \$\(if\s+\$[({]PYTHONPATH\b )
  | (?P<leaves_an_entry> :"?\$[{(]?PYTHONPATH\b | \$[{(]?PYTHONPATH(?::?-)?[})]?"?: )
  | (?P<word> [\w./-]+ )
"""
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".mk", ".env")
_LARGEST_SCRIPT, _MOST_SCRIPTS, _MOST_FOLDERS, _MOST_WORDS = 512_000, 30, 10, 5000


def plugin_variables(argv: Sequence[str], environ: Mapping[str, str], folder: Path) -> dict[str, str] | None:
    """Saves the plug-in's settings in the folder, and returns the command's variables that load it.

    Returns None if they would change what a script does.
    """
    own = environ.get("PYTHONPATH")
    if own:
        path = own if has_plugin(environ) else f"{SITE_FOLDER}:{own}"
    else:
        command = " ".join(f"\n{word}" if "\n" in word else word for word in argv)  # a script starts its own line
        use = next(_Scripts().uses(command), None)
        if use == "asks":
            return None
        path = SITE_FOLDER if use == "leaves_no_entry" else f"{SITE_FOLDER}/."  # see sitecustomize.py
    settings = PluginSettings(
        guard=os.getpid(),
        pid_namespace=os.readlink("/proc/self/ns/pid"),
        journals=str(folder),
        site_folder=SITE_FOLDER,
        had_python_path=own is not None,
        sticky_errors=[pattern for vendor in VENDORS.values() for pattern in vendor.rules.sticky_errors],
        rank_variables=list(patterns.RANK_VARIABLES),
        size_variables=[*patterns.SIZE_VARIABLES, "SLURM_NTASKS"],
    )
    write_all({folder / "settings.json": json.dumps(settings._asdict()).encode()})
    return {"PYTHONPATH": path, SETTINGS_VARIABLE: str(folder / "settings.json")}


def has_plugin(environ: Mapping[str, str]) -> bool:
    """Says whether PYTHONPATH has the plug-in's folder."""
    return not {SITE_FOLDER, f"{SITE_FOLDER}/."}.isdisjoint(environ.get("PYTHONPATH", "").split(":"))


class _Scripts:
    """Reads a command, and each shell script, Makefile and Python launcher that it leads to by name."""

    def __init__(self) -> None:
        self._folders = [Path()]  # in which a name may be meant
        self._words: set[str] = set()
        self._files: set[Path] = set()

    def uses(self, script: str) -> Iterator[str | None]:
        """Yields the kind of each use of PYTHONPATH, in their order."""
        for line in (line for line in script.splitlines() if not line.lstrip().startswith("#")):
            before, runs_make = "", False
            for found in re.finditer(_USES, line):
                word = found["word"]
                if not word:
                    yield found.lastgroup
                    continue
                runs_make |= word.lower() == "make"
                if before == "cd" or (runs_make and before.startswith("-") and before.endswith("C")):
                    self._enter(Path(word))
                yield from self._uses_in(word, before)
                before = word
            for name in _MAKEFILES if runs_make else ():
                self._words.discard(name)  # the folder may be another by now
                yield from self._uses_in(name, "")

    def _enter(self, folder: Path) -> None:
        self._folders = list(dict.fromkeys([self._folders[0] / folder, folder, *self._folders]))[:_MOST_FOLDERS]

    def _uses_in(self, word: str, before: str) -> Iterator[str | None]:
        """Yields the uses in the script that a word names, if it does. `before` is the word before it."""
        if word in self._words or len(self._words) >= _MOST_WORDS or len(self._files) >= _MOST_SCRIPTS:
            return
        self._words.add(word)
        # A path that starts with a variable, as `$ROOT/ci/env.sh` does, is tried without its first parts.
        parts = Path(word).parts[-8:]
        names = [Path(word), *(Path(*parts[start:]) for start in range(1, len(parts)))]
        with contextlib.suppress(OSError, BadInputError):
            paths = (folder / name for name in names for folder in (*self._folders, Path()))
            file = next((path for path in paths if path.is_file() and path not in self._files), None)
            if file and _is_a_script(file, before):
                self._files.add(file)
                text = read_text(file, _LARGEST_SCRIPT)
                self._folders.append(file.parent)
                yield from self.uses(text)


def _is_a_script(file: Path, before: str) -> bool:
    is_run = re.fullmatch(rf"\.|source|include|-f|(?:\S*/)?(?:sh|bash|{patterns.PYTHONS})", before)
    if is_run or file.suffix in _SCRIPT_SUFFIXES or file.name in _MAKEFILES:
        return True
    with file.open("rb") as opened:
        return opened.read(2) == b"#!" and os.access(file, os.X_OK)
