"""What a vendor provides: a rules file, `vendors/KIND.json`, and a module with a `VENDOR`."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence, Tuple

from ci_matrix.core.errors import InvalidValueError
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.versions import same_series
from ci_matrix.vendors.model import Device, DriverAnswer, Host, Reading, Selection, Software, Usage

Run = Callable[..., str]  # runs a command on a machine, and returns its output: "" where there is no such tool
# Runs a Python program in the environment of the job's steps. Returns its output, and whether it ran out of time.
RunProgram = Callable[[Path], Tuple[str, bool]]

RECORD_IT = "record it with `check-firmware --probe --update`"
SAY_SO = "once it has passed, say so under `compatibility:`"


@dataclass(frozen=True)
class Rules:
    """The keys of `vendors/KIND.json`. Patterns are regular expressions that ignore case."""

    kind: str
    updated: str  # when the facts were last read from their sources
    versions: Mapping[str, Mapping[str, str]]  # driver, firmware, software: a `pattern` and an `example`
    hints: Mapping[str, str]  # for audit: patterns for a `label`, container `options` and a `command`
    container_options: str = ""
    # Its own commands that take docker's arguments, and the options that each adds.
    docker_wrappers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    device_option: str = ""  # for a container runtime that needs an option for each device, by its `{number}`
    model_names: Mapping[str, str] = field(default_factory=dict)  # a name in use: a pattern for the models it means
    model_variants: Sequence[str] = ()  # words that make another model of a name, as `Ti` does
    model_forms: Mapping[str, str] = field(default_factory=dict)  # a form factor: the words that tell it in a name
    model_brands: Sequence[str] = ()  # words that tell no model from another, as `GeForce`
    vague_models: str = "(?!)"  # the name that its tool gives to any device that it does not know
    compatibility: Mapping[str, Any] = field(default_factory=dict)  # only the vendor's module reads this
    messages: Sequence[Mapping[str, Any]] = ()  # what its software prints in a log; `explain` reads these
    # Patterns for the exceptions after which a process cannot use its device again; `resume-tests` then starts another.
    # What they match is published, so they have no wildcards.
    sticky_errors: Sequence[str] = ()
    rule_ids: Mapping[str, Any] = field(default_factory=dict)  # what the vendor's own findings mean

    # Recognising its software.
    images: Sequence[str] = ()  # the first that matches a reference wins; see registry.software_of_image
    bare_images: str = "(?!)"  # names, without the tag, of those that hold its toolkit and no framework
    named_releases: Mapping[str, str] = field(default_factory=dict)
    config_marks: Sequence[str] = ()  # variables or labels that only this vendor's images have
    config_releases: Mapping[str, str] = field(default_factory=dict)  # those that hold the release: its pattern
    installed: Sequence[Mapping[str, Any]] = ()  # a `variable`, `file` (a glob) or `command`, and a `pattern`
    packages: str = "(?!)"  # how the names of its Python packages start
    # Patterns, with the groups of `images`, for a build's `tags`, for `indexes`, for `frameworks` and `runtimes` (as
    # `name==version` or `name[extra]`), for `conda` packages, and for the lines of `torch_version`, its version.py.
    # Packages that are `named` for a release count only in a command, and `unjudged` ones tell none.
    wheels: Mapping[str, Any] = field(default_factory=dict)
    # By package, the `files` (a glob) that `Vendor.read_library` asks, and any number of `containers` that tell all.
    libraries: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    compat_marks: str = "(?!)"  # in a command or a library path, what shows that a job has forward compatibility
    has_torch_build: bool = False  # torch has a build of its own for it, rather than a plug-in beside any build
    bundled_in_wheels: bool = False  # wheels bring the runtime along, so a host's own copy may never be loaded

    # Probing a machine.
    tool: str = ""
    version_commands: Sequence[str] = ()  # any of them prints both the driver and the firmware
    tool_folders: Sequence[str] = ()  # where the tool is when PATH lacks it
    tool_variables: Mapping[str, str] = field(default_factory=dict)  # what the tool needs in order to print
    driver_files: Mapping[str, str] = field(default_factory=dict)  # without the tool: a path, and words before its text
    faults: Sequence[Mapping[str, str]] = ()  # a `pattern` (a group `device` is its index), `verdict`, `reason`, `fix`
    fault_exit_codes: Sequence[int] = ()
    devices_must_agree: bool = False  # whether a mix of models or firmware is a fault, or only worth a warning
    idle_memory_mib: int = 0  # what an unused device shows
    container_visibility: Sequence[str] = ()  # variables that hide devices from a container, the tool included
    process_visibility: Sequence[str] = ()  # variables that hide devices from a program, but not from the tool
    hidden_by: Mapping[str, str] = field(default_factory=dict)  # a variable: a pattern for values that hide them all

    @classmethod
    def load(cls, kind: str) -> Rules:
        return cls(**json.loads(Path(__file__).with_name(f"{kind}.json").read_bytes()))

    def options_for(self, devices: int) -> str:
        """Returns the options with which a container gets the machine's first `devices` devices."""
        each = (self.device_option.format(number=number) for number in range(devices) if self.device_option)
        return " ".join([*each, self.container_options]).strip()

    def hiding_variable(self, environ: Mapping[str, str]) -> str | None:
        """Names the variable with which a job hides every device from its programs. One that is unset hides none."""
        for name, pattern in self.hidden_by.items():
            if name in environ and re.fullmatch(pattern, environ[name].strip(), re.IGNORECASE | re.DOTALL):
                return name
        return None

    def comparable(self, name: str, text: str | None) -> str | None:
        """Strips a version of its build or hash: `1.18.0-ee698fb` is 1.18.0. Returns None for what is no version."""
        match = re.fullmatch(self.versions[name]["pattern"], (text or "")[:200], re.IGNORECASE | re.ASCII)
        return match[1] if match else None

    def check_version(self, name: str, text: str) -> None:
        if not self.comparable(name, text):
            example = self.versions[name]["example"]
            raise InvalidValueError(f"{text!r} is not a {self.kind} {name} version", f"write it like {example}")

    def driver_unknown(self, rule: str, release: str) -> Finding:
        """Returns the finding on a release where the host's driver is not known."""
        message = f"its driver is unknown, so {self.kind} {release} could not be checked"
        return Finding.of(rule, Verdict.UNKNOWN, message, RECORD_IT)

    def not_in_data(self, rule: str, release: str, on: str) -> Finding:
        """Returns the finding on a release where the rules say nothing of it `on` this driver."""
        message = f"ci-matrix's data of {self.updated} does not say whether {self.kind} {release} runs on {on}"
        return Finding.of(rule, Verdict.UNKNOWN, message, SAY_SO)


def _no_rules(release: str, host: Host) -> Finding:
    """Says that nothing was compared. It is only a note, since the team chose the kind and can do nothing about it."""
    message = f"ci-matrix has no rules for `kind: {host.kind}`, so the job's software was not compared with it"
    fix = "say what you have seen under `compatibility:`, or pin a driver with `requires:`"
    return Finding("no-rules", Level.NOTE, Verdict.UNKNOWN, message, fix)


@dataclass(frozen=True)
class Vendor:
    """A vendor's rules, and the functions that know its tools. Only the rules are required."""

    rules: Rules
    # Judges a release of this vendor's software against the driver and firmware of one of its hosts.
    judge: Callable[[str, Host], Finding] = _no_rules
    # Returns what the vendor's tools say of a machine. It only reads.
    probe: Callable[[Run], str] = lambda run: ""
    # Reads any of the tools' formats, or several in a row. Returns None if the text holds none of them.
    parse: Callable[[str], Reading | None] = lambda text: None
    # Compares two versions that `Rules.comparable` gave. Returns None if that cannot be told.
    same_driver: Callable[[str, str], bool | None] = same_series
    # Returns the reasons for which the container runtime would refuse an image with these variables.
    judge_image_settings: Callable[[Mapping[str, str], Host], list[Finding]] = lambda settings, host: []
    # Returns a finding if the software may have no code for the host's devices, whatever the driver.
    judge_architecture: Callable[[Software, Host], Finding | None] = lambda software, host: None
    # Returns the mismatch of a release that only forward compatibility could run, for a job that has none.
    judge_without_compat: Callable[[str, Host], Finding | None] = lambda release, host: None
    # Returns what an installed library says of itself.
    read_library: Callable[[Path, int | None], Software | None] = lambda path, containers: None
    # Returns the devices that these variables leave to a program, or None if they leave it all.
    select_devices: Callable[[Sequence[Device], Mapping[str, str]], Selection | None] = lambda devices, environ: None
    # Asks the driver's own library whether it can start work. The devices are those that the tool listed.
    ask_driver: Callable[[RunProgram, Reading], DriverAnswer] = lambda run, reading: DriverAnswer()
    # Returns the release that a tag spells without dots, such as `714`, or None if that is ambiguous.
    release_of_digits: Callable[[str], str | None] = lambda digits: None
    # The drivers that its data names, among which an upgrade is chosen.
    known_drivers: Sequence[str] = ()
    # Returns what each device is doing now, numbered as by `parse`; none if the tool's output cannot be read.
    read_usage: Callable[[Run], list[Usage]] = lambda run: []
