"""What a vendor's module provides, and the part of its rules file that all vendors share."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, Protocol

from ci_matrix.vendors.model import Host, Judgement

if TYPE_CHECKING:
    from ci_matrix.vendors.reading import Reading

Run = Callable[..., str]  # runs a command on a machine, and gives its output: "" where there is no such tool


@dataclass(frozen=True)
class Rules:
    """One vendor's JSON file. Patterns are regular expressions that ignore case."""

    kind: str
    updated: str  # when the facts were last read from their sources
    tool: str
    container_options: str
    idle_memory_mib: int  # what an unused device shows
    versions: Mapping[str, Mapping[str, str]]  # driver, firmware, software: a `pattern` and an `example`
    images: list[str]  # the first that matches a reference wins; see registry.software_of_image
    named_releases: Mapping[str, str]
    config_marks: list[str]  # variables or labels that only this vendor's images have
    config_releases: Mapping[str, str]  # those that hold the release, with a pattern for it
    installed: list[Mapping[str, Any]]  # a `variable`, `file` or `command`, and a `pattern` for the release
    driver_files: Mapping[str, str]  # for where the tool is missing: a path, and words to put before its text
    hints: Mapping[str, str]  # for audit: patterns for a `label`, container `options` and a `command`
    model_names: Mapping[str, str]  # a name that people use, and a pattern for the models that it means
    faults: list[Mapping[str, str]]  # a `pattern` in the tool's output, its `verdict`, `reason` and `fix`
    fault_exit_codes: list[int]
    devices_must_agree: bool  # whether a mix of models or firmware is a fault, or only worth a warning
    compatibility: Mapping[str, Any]  # the vendor's module alone reads this

    @classmethod
    def beside(cls, module_file: str) -> Rules:
        return cls(**json.loads(Path(module_file).with_suffix(".json").read_bytes()))

    def comparable(self, field: str, text: str | None) -> str | None:
        """A version without its build or hash: `1.18.0-ee698fb` is 1.18.0. None if it is no version."""
        match = re.fullmatch(self.versions[field]["pattern"], (text or "")[:200], re.IGNORECASE | re.ASCII)
        return match[1] if match else None

    def check_version(self, field: str, text: str) -> None:
        if not self.comparable(field, text):
            example = self.versions[field]["example"]
            raise ValueError(f"{text!r} is not a {self.kind} {field} version; write it like {example}")


class Vendor(Protocol):
    """A module of this package."""

    RULES: Rules

    def probe(self, run: Run) -> str:
        """What the vendor's tools say of a machine. It only reads."""

    def parse(self, text: str) -> Reading | None:
        """From any of the tools' formats, or several in a row. None if the text holds none of them."""

    def judge(self, release: str, host: Host) -> Judgement:
        """A release of this vendor's software on one of its hosts."""

    def same_driver(self, recorded: str, live: str) -> bool | None:
        """Of two comparable versions. None if that cannot be told."""
