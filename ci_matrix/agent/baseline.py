"""What preflight saw of the machine, kept for the checks in and after each step.

Annotations are spelt as Python 3.8 can evaluate them, for `deserialize`.
"""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Dict, List, Mapping, Optional

from ci_matrix.agent import devices
from ci_matrix.agent.job import JobState, read_state, write_state
from ci_matrix.agent.probe import ask_driver
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.findings import Finding
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.vendors.reading import Device, Reading

_FILE = "machine.json"


@dataclass(frozen=True)
class Baseline:
    runner: str
    host: Host
    devices: List[Device] = field(default_factory=list)
    problems: List[Finding] = field(default_factory=list)  # the tool's and the driver's
    tool_variables: Dict[str, str] = field(default_factory=dict)  # a step's own could make the tool fail
    team_rules: List[TeamRule] = field(default_factory=list)
    python_folders: Dict[str, List[str]] = field(default_factory=dict)
    has_host_toolkit: bool = False  # the job declared none and has no image, so the one that was found may be used
    left_over: List[str] = field(default_factory=list)  # the fingerprints of the environments from before the job
    told: List[str] = field(default_factory=list)  # and of those whose wheels the job has been told of

    @property
    def reading(self) -> Reading:
        return Reading(self.host, tuple(self.devices), tuple(self.problems))

    def host_for(self, environ: Mapping[str, str], seconds: float) -> Host:
        """Describes the machine as a program with these variables finds it, which may be with forward compatibility."""
        answer = ask_driver(self.reading, environ, seconds)
        return replace(devices.visible_host(self.reading, environ, answer), driver_supports=answer.supports)

    def save(self, job: JobState) -> None:
        with contextlib.suppress(BadInputError):
            write_state(Path(job.home, _FILE), self)


def load_baseline(job: JobState) -> Optional[Baseline]:
    """Returns None where preflight read no machine."""
    return read_state(Path(job.home, _FILE), Baseline)
