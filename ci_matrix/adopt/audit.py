"""What is wrong with the accelerator jobs of hand-written workflows. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from ci_matrix.adopt.image_registry import Inspection
from ci_matrix.adopt.job_images import ImageUse, Place
from ci_matrix.adopt.survey import FoundJob, Site
from ci_matrix.core.findings import Finding, Verdict, level_of
from ci_matrix.plan.fleet import Fleet, Selector, name_some
from ci_matrix.plan.runner_check import Want
from ci_matrix.project.fields import is_computed, step_minutes_problem
from ci_matrix.project.model import Runner
from ci_matrix.project.yaml_nodes import Node, Source
from ci_matrix.vendors.model import Host, Judgement, Needs, TeamRule

_IGNORE = re.compile(r"#.{0,200}?\bci-matrix: *ignore(?:\[([^\]]{0,500})\])?")
_MAX_JOB_MINUTES = 5 * 24 * 60  # on a self-hosted runner
_MOST_JUDGEMENTS = 10  # of one image


@dataclass(frozen=True)
class _Said:
    place: Place
    judgement: Judgement
    once: object = None  # of those in a file that have this in common, only the first is told
    runner: str | None = None
    image: str | None = None


def audit(
    jobs: Sequence[FoundJob], fleet: Fleet, team_rules: Sequence[TeamRule], inspected: Mapping[str, Inspection]
) -> list[Finding]:
    fit, lines = _Fit(fleet, team_rules, inspected), cache(_lines)
    findings: dict[object, Finding] = {}
    for job in jobs:
        for said in _audit_job(job, fit):
            source, line, judgement = said.place.node.source, said.place.line, said.judgement
            ignore = _IGNORE.search(lines(source)[line - 1])
            if ignore and (ignore[1] is None or judgement.rule in ignore[1].replace(",", " ").split()):
                continue
            verdict = judgement.verdict
            finding = Finding(
                judgement.rule, level_of(verdict), verdict, judgement.reason, judgement.fix, judgement.evidence,
                source.name, line, said.runner, said.image,
            )  # fmt: skip
            findings.setdefault((source.name, judgement.rule, said.once) if said.once else finding, finding)
    return sorted(findings.values(), key=lambda finding: (finding.file, finding.line))


def _lines(source: Source) -> list[str]:
    return re.split("[\n\x85\u2028\u2029]", f"{source.text}\n")


def _audit_job(job: FoundJob, fit: _Fit) -> Iterator[_Said]:
    if "accelerator" in job.node.entries:  # a source for render, which checks it
        return
    if job.calls_workflow:
        uses = job.node.entries["uses"][1]
        yield _unresolved(_at(uses), f"the workflow {uses.text}", "audit that file, with this project's runners/")
        return
    yield from _timeouts(job)
    yield from _hang_protection(job)
    for site in job.sites:
        if not site.selector:
            runs_on = job.node.entries["runs-on"][1]
            typed = " ".join(node.text for node in runs_on.walk() if node.text and is_computed(node.text))
            yield _unresolved(_at(runs_on), f"the runs-on {typed}", "let preflight check the machine at run time")
        for use in site.images:
            yield from fit.of(site, use)


def _timeouts(job: FoundJob) -> Iterator[_Said]:
    steps, node = job.node.items_at("steps"), job.node.get("timeout-minutes")
    text = (node.text if node else None) or ""
    scripts = [step for step in steps if "run" in step.entries]
    if not node and not (scripts and all("timeout-minutes" in step.entries for step in scripts)):
        reason = f"{job.id} has no timeout-minutes, so a hang can hold its runner for 6 hours"
        yield _warning(job.key, "no-timeout", reason, "add timeout-minutes, at about twice the job's usual time")
    is_valid = re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text) and 0 < float(text) <= _MAX_JOB_MINUTES
    if node and not is_valid and not is_computed(text):
        reason = f"a job's timeout-minutes is a number from 1 to {_MAX_JOB_MINUTES} on GitHub, not {text!r}"
        yield _warning(node, "invalid-timeout", reason, "write a plain number of minutes")
    for step in steps:
        if problem := step_minutes_problem(step):
            yield _warning(step.entries["timeout-minutes"][1], "invalid-timeout", problem.cause, problem.fix)


def _hang_protection(job: FoundJob) -> Iterator[_Said]:
    steps = [step for step in job.node.items_at("steps") if "run" in step.entries]
    texts = [owner.text_at("defaults", "run", "shell") for owner in (job.node, job.workflow)]
    texts += [step.text_at(key) for step in steps for key in ("shell", "run")]
    is_windows = "windows" in f"{job.workflow.source.name} {[site.selector for site in job.sites]}".lower()
    if steps and not is_windows and not any(re.search("ci.matrix guard", text or "") for text in texts):
        reason = f"nothing in {job.id} notices a hang before a time limit does, or saves its stacks"
        fix = "`ci-matrix import` this file, or add ci-matrix's action and `shell: ci-matrix guard -- bash -e {0}`"
        yield _warning(job.key, "no-hang-protection", reason, fix)


class _Fit:
    def __init__(self, fleet: Fleet, team_rules: Sequence[TeamRule], inspected: Mapping[str, Inspection]) -> None:
        self._fleet, self._team_rules, self._inspected = fleet, team_rules, inspected
        self._judged = cache(self._judge)
        self._hosts = cache(self._by_host)

    def of(self, site: Site, use: ImageUse) -> Iterator[_Said]:
        inspection = self._inspected.get(use.reference)
        want = Want(Needs(use.software), use.reference)
        want = inspection.applied_to(want) if inspection else want
        software = want.needs.software
        if inspection and (judgement := inspection.judgement(use.software)):
            yield _Said(use.place, judgement, use.reference, image=use.reference)
        elif not (software and software.release):
            yield _untold(use)
        for judgement, runners in self._judged(site.selector, want) if site.selector and software else ():
            reason = f"on {name_some(runners)}, which could take the job: {judgement.reason}"
            told = Judgement(judgement.rule, judgement.verdict, reason, judgement.evidence, judgement.fix)
            yield _Said(use.place, told, runner=runners[0].name, image=use.reference)

    def _judge(self, selector: Selector, want: Want) -> list[tuple[Judgement, list[Runner]]]:
        found: dict[Judgement, list[Runner]] = {}
        for host, runners in self._hosts(selector).items():
            for judgement in want.judge(host, self._team_rules):
                if judgement.verdict is not Verdict.OK and judgement.rule != "unknown-software":
                    found.setdefault(judgement, []).extend(runners)
        return sorted(found.items(), key=lambda pair: pair[0].verdict is not Verdict.MISMATCH)[:_MOST_JUDGEMENTS]

    def _by_host(self, selector: Selector) -> dict[Host, list[Runner]]:
        hosts: dict[Host, list[Runner]] = {}
        for runner in self._fleet.matching(selector):
            hosts.setdefault(runner.host, []).append(runner)
        return hosts


def _untold(use: ImageUse) -> _Said:
    if not use.is_resolved:
        return _unresolved(
            use.place, f"the image {use.reference}", "give the action its `software`, and preflight checks it"
        )
    kind = use.software.kind if use.software else "accelerator"
    reason = f"the {kind} release in {use.reference} cannot be told from its name"
    fix = "run `ci-matrix audit --inspect`, or record its `software:` under `images:` in ci-matrix.yaml"
    return _Said(
        use.place, Judgement("unknown-release", Verdict.UNKNOWN, reason, fix=fix), use.reference, image=use.reference
    )


def _unresolved(place: Place, what: str, fix: str) -> _Said:
    reason = f"{' '.join(what.split())[:300]} could not be resolved, so it was not checked"
    return _Said(place, Judgement("unresolved", Verdict.UNKNOWN, reason, fix=fix), what)


def _warning(node: Node, rule: str, reason: str, fix: str) -> _Said:
    return _Said(_at(node), Judgement(rule, Verdict.WARN, reason, fix=fix))


def _at(node: Node) -> Place:
    return Place(node, node.line)
