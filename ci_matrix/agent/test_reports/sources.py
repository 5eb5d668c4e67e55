"""Finds and reads the files of Python tests. An id starts at pytest's root, which a JUnit report does not name."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import warnings
from itertools import islice, takewhile
from pathlib import Path, PurePosixPath
from typing import Callable, Iterable, Sequence

from ci_matrix.agent.test_reports.search import checked_out
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import read_text

_LARGEST_SOURCE = 2_000_000
_DATA_FILES, _MOST_DATA_FILES, _LARGEST_DATA = (".json", ".yaml", ".yml", ".toml", ".txt", ".csv"), 200, 20_000
_MOST_MISSES = 3  # searches of every folder that found nothing; the tests are then taken to be of another language
_FRAME_FILE = r'(?m)^(?:\s*File "|\s*)([^\s":]+\.py)(?:", line |:)\d'  # in Python's tracebacks and in pytest's
_OF_THE_RUNNER = {"pytest", "_pytest", "pluggy", "xdist", "execnet"}  # which every failure passes through


class Sources:
    """Knows the Python files of a step's tests."""

    def __init__(self, roots: Iterable[str], folders: Sequence[str] = ()) -> None:
        """Takes the folders that are likely to be pytest's root, and those that may be."""
        self._roots, self._folders, self._misses = list(dict.fromkeys(roots)), folders, 0
        self.node_id = functools.lru_cache(None)(self._node_id)
        self._data = functools.lru_cache(None)(_committed_data)
        self._imports = functools.lru_cache(None)(self._read_imports)

    def _node_id(self, dotted: str, *, by_pytest: bool) -> str | None:
        """Returns `tests/test_a.py::TestB` for `tests.test_a.TestB`, or None if that is of no Python file."""
        parts = dotted.split(".")
        # `--junit-prefix` puts one more part in front.
        found = self._search(lambda root: _node_in(root, parts) or (_node_in(root, parts[1:]) if by_pytest else None))
        if found or not by_pytest:
            return found and found[1]
        # It ran elsewhere, as in a container that is gone.
        modules = len(parts) - len(list(takewhile(lambda part: part[:1].isupper(), reversed(parts[1:]))))
        return "::".join([f"{'/'.join(parts[:modules])}.py", *parts[modules:]])

    def text_around(self, file: str) -> str:
        """Returns the text of a test's file, its conftests, the project's modules that it imports and its data."""
        found = self._find(file)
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
        return "\n".join([*map(_read, [path, *sorted(others)]), self._data(path.parent.resolve())])

    def modules_in(self, file: str, failure: str) -> list[str]:
        """Returns names among which are the packages in a failure's frames, the innermost first.

        A package counts if a frame is in it, or if the failure's text uses a name that the test imports from it.
        """
        paths = re.findall(_FRAME_FILE, failure)
        inside = (re.split(r"(?:site|dist)-packages/", path)[1:] for path in reversed(paths))
        names = [PurePosixPath(parts[-1].partition("/")[0]).stem for parts in inside if parts]
        words = set(re.findall(r"\w+", failure))
        names += [module.partition(".")[0] for name, module in self._imports(file).items() if name in words]
        names += [part for path in paths if "-packages/" not in path for part in path[:-3].split("/")[-3:]]
        return [name for name in dict.fromkeys(names) if name not in _OF_THE_RUNNER]

    def _read_imports(self, file: str) -> dict[str, str]:
        """Returns the module of each name that a file imports."""
        found = self._find(file)
        modules = {}
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about its escapes, which are not ours to tell of
            for node in ast.walk(ast.parse(_read(Path(*found)) if found else "")):
                if isinstance(node, ast.Import):
                    modules.update({each.asname or each.name.partition(".")[0]: each.name for each in node.names})
                elif isinstance(node, ast.ImportFrom):
                    modules.update({each.asname or each.name: node.module or each.name for each in node.names})
        return modules

    def _find(self, file: str) -> tuple[str, str] | None:
        """Returns the root that has a Python file, and the file."""
        return self._search(lambda root: file if Path(root, file).is_file() else None) if file.endswith(".py") else None

    def _search(self, look_in: Callable[[str], str | None]) -> tuple[str, str] | None:
        """Returns the first root in which something is found, and that."""
        for root in (*self._roots, *(self._folders if self._misses < _MOST_MISSES else ())):
            with contextlib.suppress(OSError, ValueError):  # a name that no file can have
                found = look_in(root)
                if found:
                    self._roots += [] if root in self._roots else [root]
                    return root, found
        self._misses += 1
        return None


def _node_in(folder: str, parts: Sequence[str]) -> str | None:
    """Returns the id that these parts spell below a folder. A folder's or a file's own name may have dots."""
    for end in range(1, len(parts) + 1):
        name = ".".join(parts[:end])
        below = _node_in(f"{folder}/{name}", parts[end:]) if name and Path(folder, name).is_dir() else None
        if below:
            return f"{name}/{below}"
        if Path(folder, f"{name}.py").is_file():
            return "::".join([f"{name}.py", *parts[end:]])
    return None


def _committed_data(folder: Path) -> str:
    """Returns the names and the text of the data files below a folder, as git has them. A step may write others."""
    paths = (Path(top, name) for top, _, names in os.walk(folder) for name in names if name.endswith(_DATA_FILES))
    files = sorted(checked_out(islice(paths, _MOST_DATA_FILES)))
    return "\n".join(f"{file.relative_to(folder)}\n{_read(file, _LARGEST_DATA)}" for file in files)


def _read(path: Path, limit: int = _LARGEST_SOURCE) -> str:
    with contextlib.suppress(BadInputError):
        return read_text(path, limit) if os.path.isfile(path) else ""  # noqa: PTH113
    return ""
