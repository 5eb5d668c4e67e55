"""Reads and writes ci-matrix.observed.json, in which `sync` notes what each job last ran, and where.

It is committed, so it holds nothing that differs from one night to the next: no run's id, runner's name or result.
"""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text
from ci_matrix.core.labels import label_set
from ci_matrix.vendors.registry import parse_software

OBSERVED_FILE = "ci-matrix.observed.json"

_LARGEST_FILE = 20_000_000

_Software = Annotated[str, AfterValidator(lambda text: str(parse_software(text)))]


class Origin(str, Enum):
    """What a job got some software from."""

    CONTAINER = "container"  # the job's own
    IMAGE = "image"  # one that a step started
    PULLED_IMAGE = "pulled-image"  # one that a step pulled, and was not seen to start
    TOOLKIT = "toolkit"  # what preflight found installed on the host
    WHEEL = "wheel"


class _Entry(BaseModel):
    model_config = ConfigDict(
        frozen=True, defer_build=True, populate_by_name=True, alias_generator=lambda name: name.replace("_", "-")
    )


class SeenSoftware(_Entry):
    """An image, a wheel or a toolkit that a job was seen to run."""

    origin: Origin
    name: str = ""  # an image's reference, or a wheel as `name==version`
    release: _Software | None = None  # such as `cuda 12.4`

    @property
    def is_image(self) -> bool:
        return self.origin not in (Origin.WHEEL, Origin.TOOLKIT)


class ObservedRun(_Entry):
    """One way in which a job was seen to run. The rows of its matrix may run in several."""

    date: datetime.date  # of the first run that `sync` saw to be like this
    labels: tuple[str, ...] = ()  # those that it asked for
    group: str | None = None  # only where it asked for no label
    kind: _Software | None = None  # the vendor whose devices it listed
    software: tuple[SeenSoftware, ...] = ()
    forward_compatible: tuple[str, ...] = ()  # the drivers on which it passed, though its wheels need a newer one
    differs_by_host: bool = False  # it passed with these wheels, and with others on a runner with another driver
    names: tuple[str, ...] = ()  # of its rows on GitHub, only where the job runs in several ways

    @property
    def place(self) -> tuple[frozenset[str], str | None]:
        """Returns a value that is equal for runs that asked for the same runners."""
        return label_set(self.labels), self.group


# By the workflow's path, and then by the job's id. Another repository's paths start with its OWNER/NAME.
ObservedJobs = Mapping[str, Mapping[str, tuple[ObservedRun, ...]]]


class _File(_Entry):
    version: Literal[1] = Field(alias="schema")
    workflows: dict[str, dict[str, tuple[ObservedRun, ...]]] = {}


def is_own_workflow(path: str) -> bool:
    """Says whether a path in the file is of this repository, and not of another that shares its runners."""
    return path.startswith(".github/")


def read_observed(root: Path) -> ObservedJobs | None:
    """Returns what the project's file says, or None if `sync` has never written one."""
    if not (root / OBSERVED_FILE).exists():
        return None
    fix = "delete the file, and run `ci-matrix sync`"
    try:
        return _File.model_validate(json.loads(read_text(root / OBSERVED_FILE, _LARGEST_FILE, OBSERVED_FILE))).workflows
    except json.JSONDecodeError as error:
        problem = Problem(f"it is not JSON: {error.msg}", fix, OBSERVED_FILE, error.lineno)
    except ValidationError as error:
        path = error.errors()[0]["loc"]
        fix = f"upgrade ci-matrix; or {fix}" if path == ("schema",) else fix
        problem = Problem(f"{' > '.join(map(str, path)) or 'it'} is not as `sync` writes it", fix, OBSERVED_FILE, 1)
    except (RecursionError, ValueError):
        problem = Problem("it is not as `sync` writes it", fix, OBSERVED_FILE, 1)
    raise BadInputError(problem)


def dump_observed(workflows: ObservedJobs) -> str:
    """Returns the file's text, with its workflows and jobs in order."""
    plain = {
        path: {
            job: [run.model_dump(mode="json", by_alias=True, exclude_defaults=True) for run in runs]
            for job, runs in jobs.items()
        }
        for path, jobs in workflows.items()
    }
    return json.dumps({"schema": 1, "workflows": plain}, indent=2, sort_keys=True) + "\n"
