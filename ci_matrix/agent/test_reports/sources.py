"""Finds and reads the files of Python tests. An id starts at pytest's root, which a JUnit report does not name."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import warnings
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Iterable, Sequence

from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import read_text

_LARGEST_SOURCE = 2_000_000
_MOST_MISSES = 3  # searches of every folder that found nothing; the tests are then taken to be of another language
_FRAME_FILE = r'(?m)^(?:\s*File "|\s*)([^\s":]+\.py)(?:", line |:)\d'  # in Python's tracebacks and in pytest's
_OF_THE_RUNNER = {"pytest", "_pytest", "pluggy"}  # which every failure passes through


class Sources:
    """Knows the Python files of a step's tests."""

    def __init__(self, roots: Iterable[str], folders: Sequence[str] = ()) -> None:
        """Takes the folders that are likely to be pytest's root, and those that may be."""
        self._roots, self._folders, self._misses = list(dict.fromkeys(roots)), folders, 0
        self.node_id = functools.lru_cache(None)(self._node_id)
        self.text_around = functools.lru_cache(None)(self._text_around)
        self._imports = functools.lru_cache(None)(self._read_imports)

    def _node_id(self, dotted: str, *, is_pytests: bool) -> str | None:
        """Returns `tests/test_a.py::TestB` for `tests.test_a.TestB`, or None if that is of no Python file."""
        parts = dotted.split(".")
        ids = ["::".join([f"{'/'.join(parts[:end])}.py", *parts[end:]]) for end in range(len(parts), 0, -1)]
        found = self._find([each.partition("::")[0] for each in ids])
        if found:
            return next(each for each in ids if each.partition("::")[0] == found[1])
        classes = len(list(takewhile(lambda part: part[:1].isupper(), reversed(parts[1:]))))
        return ids[classes] if is_pytests else None  # as where it ran in a container that is gone

    def _text_around(self, file: str) -> str:
        """Returns the text of a test's file, its conftests and the project's modules that it imports."""
        found = self._find([file]) if file.endswith(".py") else None
        if not found:
            return ""
        root, path = Path(found[0]), Path(*found)
        folders = [root / folder for folder in PurePosixPath(file).parents]
        modules = {"conftest", *self._imports(file).values()}
        others = {
            folder / f"{module.replace('.', '/')}{end}"
            for module in modules
            for folder in folders
            for end in (".py", "/__init__.py")
        }
        return "\n".join(map(_read, [path, *sorted(others)]))

    def modules_in(self, file: str, failure: str) -> list[str]:
        """Returns names among which are the packages in a failure's frames, the innermost first.

        A package counts if a frame is in it, or if the failure's text uses a name that the test imports from it.
        """
        paths = reversed(re.findall(_FRAME_FILE, failure))
        inside = (re.split(r"(?:site|dist)-packages/", path)[1:] for path in paths)
        names = [PurePosixPath(parts[-1].partition("/")[0]).stem for parts in inside if parts]
        words = set(re.findall(r"\w+", failure))
        names += [module.partition(".")[0] for name, module in self._imports(file).items() if name in words]
        names += [
            part
            for path in re.findall(_FRAME_FILE, failure)
            if "-packages/" not in path
            for part in path[:-3].split("/")[-3:]
        ]
        return [name for name in dict.fromkeys(names) if name not in _OF_THE_RUNNER]

    def _read_imports(self, file: str) -> dict[str, str]:
        """Returns the module of each name that a file imports."""
        found = self._find([file]) if file.endswith(".py") else None
        modules = {}
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about its escapes, which are not ours to tell of
            for node in ast.walk(ast.parse(_read(Path(*found)) if found else "")):
                if isinstance(node, ast.Import):
                    modules.update({each.asname or each.name.partition(".")[0]: each.name for each in node.names})
                elif isinstance(node, ast.ImportFrom):
                    modules.update({each.asname or each.name: node.module or each.name for each in node.names})
        return modules

    def _find(self, files: Sequence[str]) -> tuple[str, str] | None:
        """Returns a root, and the first of these files that is in it."""
        others = self._folders if self._misses < _MOST_MISSES else ()
        for root in (*self._roots, *others):
            for file in files:
                if os.path.isfile(f"{root}/{file}"):  # noqa: PTH113
                    self._roots += [] if root in self._roots else [root]
                    return root, file
        self._misses += 1
        return None


def _read(path: Path) -> str:
    with contextlib.suppress(BadInputError):
        return read_text(path, _LARGEST_SOURCE) if os.path.isfile(path) else ""  # noqa: PTH113
    return ""
