"""What a vendor's module provides, as its `VENDOR`. Only the rules and `judge` are required."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Mapping, Sequence, Tuple

from ci_matrix.core.findings import Finding
from ci_matrix.core.versions import same_series
from ci_matrix.vendors.model import DriverAnswer, Host, Software
from ci_matrix.vendors.reading import Device, Reading
from ci_matrix.vendors.rules import Rules
from ci_matrix.vendors.usage import Usage
from ci_matrix.vendors.visibility import Selection

Run = Callable[..., str]  # runs a command on a machine, and gives its output: "" where there is no such tool
# Runs a Python program in the environment of the job's steps. Gives its output, and whether it ran out of time.
RunProgram = Callable[[Path], Tuple[str, bool]]


@dataclass(frozen=True)
class Vendor:
    rules: Rules
    # Judges a release of this vendor's software against the driver and firmware of one of its hosts.
    judge: Callable[[str, Host], Finding]
    # Gives what the vendor's tools say of a machine. It only reads.
    probe: Callable[[Run], str] = lambda run: ""
    # Reads any of the tools' formats, or several in a row. Gives None if the text holds none of them.
    parse: Callable[[str], Reading | None] = lambda text: None
    # Compares two versions that `Rules.comparable` gave. Gives None if that cannot be told.
    same_driver: Callable[[str, str], bool | None] = same_series
    # Gives the reasons for which the container runtime would refuse an image with these variables.
    judge_image_settings: Callable[[Mapping[str, str], Host], list[Finding]] = lambda settings, host: []
    # Gives a finding if the software may have no code for the host's devices, whatever the driver.
    judge_architecture: Callable[[Software, Host], Finding | None] = lambda software, host: None
    # Gives the devices that these variables leave to a program, or None if they leave it all.
    select_devices: Callable[[Sequence[Device], Mapping[str, str]], Selection | None] = lambda devices, environ: None
    # Asks the driver's own library whether it can start work. The devices are those that the tool listed.
    ask_driver: Callable[[RunProgram, Reading], DriverAnswer] = lambda run, reading: DriverAnswer()
    # Gives the release that a tag spells without dots, such as `714`, or None if that is ambiguous.
    release_of_digits: Callable[[str], str | None] = lambda digits: None
    # The drivers that its data names, among which an upgrade is chosen.
    known_drivers: Sequence[str] = ()
    # Gives what each device is doing now, numbered as by `parse`; none if the tool's output cannot be read.
    read_usage: Callable[[Run], list[Usage]] = lambda run: []
