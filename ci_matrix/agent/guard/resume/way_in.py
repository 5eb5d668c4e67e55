"""Gets the plug-in into the command's pytest, by a folder on PYTHONPATH whose `sitecustomize` loads it.

Python's own view is put right by that file. But a script sees the variable too, and where it was unset, may now act
otherwise. So the first use of it in the step's scripts decides how the folder is added, if at all.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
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
    (?P<asks> \$\{PYTHONPATH:?[-=](?!\}|""|'') | -[nzv]\s+"?(?:\$\{?)?PYTHONPATH\b | \bPYTHONPATH\s*\?= )
  | (?P<leaves_no_entry> \$\{PYTHONPATH:?\+ )
  | :"?\$[{(]?PYTHONPATH\b | \$[{(]?PYTHONPATH(?::?-)?[})]?"?:
  | (?<![\w./-]) (?: (?P<script>[\w./-]{1,300}\.(?:sh|bash)) | (?P<make>make) ) (?![\w./-])
"""
_LARGEST_SCRIPT, _MOST_SCRIPTS = 512_000, 20


def plugin_variables(argv: Sequence[str], environ: Mapping[str, str], folder: Path) -> dict[str, str] | None:
    """Saves the plug-in's settings in the folder, and returns the command's variables that load it.

    Returns None if they would change what a script does.
    """
    own = environ.get("PYTHONPATH")
    if own:
        path = own if has_plugin(environ) else f"{SITE_FOLDER}:{own}"
    else:
        use = next(_uses(shlex.join(argv), seen=set()), None)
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


def _uses(script: str, seen: set[str]) -> Iterator[str | None]:
    """Yields the kind of each use of PYTHONPATH in a script, and in the scripts that it names, in their order."""
    for found in re.finditer(_USES, re.sub(r"(?m)^[ \t]*#.*", "", script)):
        name = found["script"] or (found["make"] and "Makefile")
        if not name:
            yield found.lastgroup
            continue
        # A path that starts with a variable, as `$ROOT/ci/env.sh` does, is tried from the working folder.
        files = (Path(*Path(name).parts[start:]) for start in range(len(Path(name).parts)))
        with contextlib.suppress(OSError, BadInputError, StopIteration):
            file = next(file for file in files if file.is_file())
            if str(file) not in seen and len(seen) < _MOST_SCRIPTS:
                seen.add(str(file))
                yield from _uses(read_text(file, _LARGEST_SCRIPT), seen)
