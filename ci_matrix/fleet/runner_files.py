"""Decides what `check-firmware --update` records in the runner files."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.fleet.runner_check import Observation
from ci_matrix.project.model import Runner
from ci_matrix.project.runner_update import facts_to_record, updated_text
from ci_matrix.project.yaml_edit import saved_like


def updated_runners(observations: list[Observation]) -> tuple[list[Observation], dict[Path, bytes], list[Finding]]:
    """Gives the observations as they stand after the update, the files to write, and what was recorded."""
    contents, after, findings = {}, [], []
    for one in observations:
        runner, live = one.runner, one.live
        if live and (one.is_faulty or live.kind != runner.host.kind):
            message = "nothing was recorded, since the machine is faulty or of another kind"
            findings.append(_finding(runner, Verdict.WARN, message))
        elif live and (facts := facts_to_record(runner.host, live)):
            contents[Path(runner.file)] = saved_like(Path(runner.file), updated_text(runner, facts))
            recorded = ", ".join(f"{name} {fact}" for name, fact in facts.items())
            findings.append(_finding(runner, Verdict.OK, f"recorded {recorded}"))
            if "driver" in facts and runner.host.firmware and not live.firmware:
                message = f"its firmware is still recorded as {runner.host.firmware}, as {one.source} does not give it"
                fix = "if that has changed too, use --probe, or edit the file"
                findings.append(_finding(runner, Verdict.WARN, message, fix))
            runner = replace(runner, host=replace(runner.host, **{name: getattr(live, name) for name in facts}))
        after.append(replace(one, runner=runner))
    return after, contents, findings


def _finding(runner: Runner, verdict: Verdict, message: str, fix: str = "") -> Finding:
    return Finding.of("update", verdict, f"{runner.name}: {message}", fix, file=runner.file, line=1, runner=runner.name)
