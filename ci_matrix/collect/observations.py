"""Learns which driver and firmware a runner has now: from a probe, a saved output or its last preflight."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ci_matrix.agent.facts import runner_name
from ci_matrix.agent.probe import probe
from ci_matrix.core.errors import CannotTellError, Problem
from ci_matrix.core.files import read_bytes, read_stream
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.fleet.runner_check import Observation, how_to_get_versions
from ci_matrix.project.model import Runner
from ci_matrix.vendors.reading import MAX_OUTPUT
from ci_matrix.vendors.registry import VENDORS, parse_output

Progress = Callable[[Iterable[Observation], int, str], Iterable[Observation]]

_PROBES_AT_ONCE = 32


def probed(runners: Sequence[Runner], progress: Progress) -> list[Observation]:
    """Runs the vendor's tool on each runner, here or over SSH."""
    local = [runner for runner in runners if not runner.ssh]
    if len(local) > 1:  # this machine can be only one of them
        local = [runner for runner in local if runner.answers_to(runner_name(os.environ))]

    def observe(runner: Runner) -> Observation:
        where = f"{runner.ssh}, over SSH" if runner.ssh else "this machine"
        fix = f"add `ssh: USER@HOST` to {runner.file}, or run this on the runner, for it alone"
        if not runner.ssh and runner not in local:
            return Observation(runner, failure=Problem("its runner file does not say how to reach it", fix))
        try:
            reading = probe(runner.host.kind, ssh=runner.ssh)
        except CannotTellError as error:
            return Observation(runner, failure=error.problems[0])
        if not reading:
            cause = f"{VENDORS[runner.host.kind].rules.tool} was not found on {where}"
            return Observation(runner, failure=Problem(cause, "put it on PATH there" if runner.ssh else fix))
        return Observation(runner, f"a probe of {where}", reading.host, reading.problems)

    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        return list(progress(pool.map(observe, runners), len(runners), "Probing"))


def from_output(runner: Runner, path: str) -> Observation:
    name = "standard input" if path == "-" else path
    data = read_stream(sys.stdin.buffer, MAX_OUTPUT, name) if path == "-" else read_bytes(Path(path), MAX_OUTPUT)
    reading = parse_output(data.decode("utf-8-sig", "replace"), runner.host.kind)
    if reading:
        return Observation(runner, name, reading.host, reading.problems, is_pasted=True)
    tool = VENDORS[runner.host.kind].rules.tool
    cause = f"{name} holds no output of {tool} that can be read"
    return Observation(runner, failure=Problem(cause, f"{how_to_get_versions(runner.host.kind)}, as UTF-8 text"))


def from_github(runners: Sequence[Runner], repository: str | None, progress: Progress) -> list[Observation]:
    """Reads what each runner's last trusted preflight recorded."""
    from ci_matrix.github.client import connect
    from ci_matrix.github.errors import UnreachableError
    from ci_matrix.github.preflights import Preflights

    preflights = Preflights(connect(repository))

    def observe(runner: Runner) -> Observation:
        try:
            found = preflights.last(runner.name, runner.match)
        except UnreachableError as error:  # another runner's record may still be read
            return Observation(runner, failure=error.problems[0])
        if not found or not (host := found.record.host) or host.kind not in VENDORS:
            cause = "GitHub has no preflight of it from a schedule, push or dispatch on the default branch"
            return Observation(
                runner, failure=Problem(cause, "run a rendered workflow on it, or use --probe or --from")
            )
        rules = VENDORS[host.kind].rules  # a record is untrusted, and --update writes these down
        driver, firmware = (rules.comparable("driver", host.driver), rules.comparable("firmware", host.firmware))
        may_be_a_share = found.record.image and (host.devices or 0) < (runner.host.devices or 0)
        host = replace(host, driver=driver, firmware=firmware, devices=None if may_be_a_share else host.devices)
        faults = tuple(
            Finding.of(finding.rule, finding.verdict, finding.message.partition(": ")[2], fix=finding.fix)
            for finding in found.record.findings
            if finding.verdict is Verdict.RUNNER_FAULT and finding.rule != "maintenance"
        )
        return Observation(runner, f"the preflight of run {found.run.id}, on {found.run.began:%Y-%m-%d}", host, faults)

    return list(progress(map(observe, runners), len(runners), "Reading GitHub"))
