"""What the machine's owner chose, and where the hook keeps its files in the runner's folder.

Annotations are spelt as Python 3.8 can evaluate them, for `deserialize`.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, Optional

from ci_matrix.core.files import read_bytes
from ci_matrix.records.serialization import deserialize

FOLDER = "ci-matrix-hook"  # in the runner's folder
SETTINGS_FILE = "settings.json"
LAUNCHER = "bin/ci-matrix"

_SIZE_LIMIT = 1_000_000


@dataclass(frozen=True)
class HookSettings:
    preflight: str = "warn"
    limits: Dict[str, str] = field(default_factory=dict)  # the guard's flags by name, as typed
    on_fault: Optional[str] = None  # a shell command


def read_settings(folder: Path) -> HookSettings:
    return deserialize(HookSettings, json.loads(read_bytes(folder / SETTINGS_FILE, _SIZE_LIMIT)))
