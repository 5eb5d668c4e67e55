"""Compares what `audit` says of a workflow with what `render --check` says of its import, through their JSON."""

import shutil
from pathlib import Path

import yaml

from ci_matrix.core.findings import Verdict, worst
from tests.support.cli import ci_matrix

# Render's findings about how it rewrites a job, and not about where the job's software fits.
NOT_ABOUT_FIT = {"stale-output", "unguarded-step", "actionlint-labels"}


def audit_verdicts(repository, file):
    jobs = ci_matrix(repository, "audit", file, "--format", "json").json["accelerator_jobs"]
    return {job["id"]: job["verdict"] for job in jobs if job["file"] == file}


def render_verdicts(repository, file):
    """A job that render keeps off a runner by a label is one that could land there as it was written."""
    try:
        imported = ci_matrix(repository, "import", file)
        assert imported.code == 0, imported.err
        findings = ci_matrix(repository, "render", "--check", "--format", "json").json["findings"]
        has_block = _jobs_with_blocks(repository / "workflows" / Path(file).name)
    finally:
        shutil.rmtree(repository / "workflows", ignore_errors=True)
    verdicts = {job: [] for job in has_block}
    for finding in findings:
        job = finding["message"].split()[0].rstrip(":")
        if job in verdicts and finding["rule"] not in NOT_ABOUT_FIT:
            verdicts[job].append(Verdict.MISMATCH if finding["rule"] == "routed" else Verdict(finding["verdict"]))
    return {job: worst(found).value for job, found in verdicts.items()}


def verdicts(repository, file):
    """Each job's pair of verdicts. A job that only one of the two commands knows has None for the other."""
    audited = audit_verdicts(repository, file)
    rendered = render_verdicts(repository, file)
    return {job: (audited.get(job), rendered.get(job)) for job in {**audited, **rendered}}


def _jobs_with_blocks(source):
    jobs = yaml.load(source.read_text(encoding="utf-8-sig"), yaml.CBaseLoader)["jobs"]
    return [name for name, job in jobs.items() if "accelerator" in job]
