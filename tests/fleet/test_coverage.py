"""What audit says of how much it has covered, and how it orders its findings."""

import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.machines import GAUDI_IMAGE
from tests.support.projects import runner, workflow

FILE, FITS = ".github/workflows/nightly.yml", GAUDI_IMAGE.format("1.18.0")
ACTION = "{uses: acme/ci-matrix@v1}"
SYNCED = {"ci-matrix.observed.json": '{"schema": 1}'}


def audit(folder, text, *flags, machine=runner()):  # noqa: B008
    write_files(folder, {FILE: text, "runners/x.yaml": machine})
    return ci_matrix(folder, "audit", *flags)


@pytest.mark.parametrize(
    ("job", "reason", "rule"),
    [
        (f"runs-on: gaudi3\ncontainer: {FITS}", "no runner file matches", "untracked-runner"),
        ("runs-on: gaudi2\ncontainer: acme/ci:main", "its image's name tells no", "unknown-release"),
        ("runs-on: gaudi2", "it was not seen to use", "unknown-software"),
        (
            "runs-on: gaudi2\ncontainer: ${{ vars.I }}",
            "only the run can tell its software",
            "unresolved",
        ),
        (
            f"runs-on: ${{{{ vars.R }}}}\ncontainer: {FITS}",
            "only the run can tell its runner",
            "unresolved",
        ),
    ],
    ids=range(5),
)
def test_a_job_that_was_not_compared_says_why(tmp_path, job, reason, rule):
    text = workflow(f"{job}\nsteps: [{{run: pytest}}]")
    report = audit(tmp_path, text, "--format", "json").json
    assert (report["compared"], report["verdict"]) == (0, "unknown")
    assert report["accelerator_jobs"][0]["reason"].startswith(reason)
    assert rule in [finding["rule"] for finding in report["findings"]]
    assert "For the 1 not compared, `ci-matrix sync` looks" in audit(tmp_path, text).out.splitlines()[-1]
    write_files(tmp_path, SYNCED)
    assert "To compare" not in audit(tmp_path, text).out  # no one change is sure to be enough


def test_a_wheel_that_names_no_release_is_the_reason_and_not_the_image_around_it(tmp_path):
    install = "pip install torch --index-url https://download.pytorch.org/whl/xpu"
    text = workflow(f"runs-on: pvc\ncontainer: acme/ci:main\nsteps: [{{run: {install}}}]")
    report = audit(tmp_path, text, "--format", "json", machine="kind: xpu\nlabels: [pvc]\ndriver: 1.6.33578").json
    assert report["accelerator_jobs"][0]["reason"] == "its wheel's version and index tell no release"


def test_a_runner_with_no_versions_is_no_comparison(tmp_path):
    text = workflow(f"runs-on: gaudi2\ncontainer: {FITS}\nsteps: [{{run: pytest}}]")
    last = audit(write_files(tmp_path, SYNCED), text, machine="kind: gaudi\nlabels: [gaudi2]").out.splitlines()[-1]
    assert "0 compared with a runner, 0 guarded. To compare 1 more, give `ci-matrix check-firmware NAME" in last


@pytest.mark.parametrize(("driver", "is_promised"), [("driver: 550.90.07", True), ("", False)])
def test_pinning_torch_is_promised_to_compare_a_job_only_if_its_runner_has_versions(tmp_path, driver, is_promised):
    text = workflow("runs-on: h100\nsteps: [{run: pip install torch}]")
    out = audit(write_files(tmp_path, SYNCED), text, machine=f"kind: cuda\nlabels: [h100]\n{driver}").out
    assert ("To compare 1 more, pin torch" in out) is is_promised


@pytest.mark.parametrize(
    ("steps", "guarded", "rules"),
    [
        ("{run: a}", 0, ["no-hang-protection"]),
        ("{uses: acme/ci-matrix@v1, with: {guard-steps: named}}, {run: a}", 0, ["no-hang-protection"]),
        ("{run: a, shell: 'ci-matrix guard -- bash {0}'}", 1, []),
        (ACTION + ", {run: a}", 1, []),
        (ACTION + ", {run: a, shell: python}", 1, ["unguarded-step"]),
        (ACTION + ", {run: a, shell: python, env: {CI_MATRIX_GUARD: 'off'}}", 1, []),
        (ACTION + ", {parallel: [{run: a}, {run: b, env: {CI_MATRIX_PARALLEL: true}}]}", 1, ["unguarded-step"]),
        (ACTION + ", {parallel: [{run: a, env: {CI_MATRIX_GUARD: 'off'}}, {uses: actions/cache@v5}]}", 1, []),
        ("{parallel: [{run: a}, {run: b}]}", 0, ["no-hang-protection"]),
    ],
    ids=range(9),
)
def test_which_jobs_are_guarded(tmp_path, steps, guarded, rules):
    text = workflow(f"runs-on: gaudi2\ntimeout-minutes: 5\ncontainer: {FITS}\nsteps: [{steps}]")
    report = audit(tmp_path, text, "--format", "json").json
    assert (report["compared"], report["guarded"], [each["rule"] for each in report["findings"]]) == (1, guarded, rules)


def test_errors_come_first_and_like_findings_share_their_fix(tmp_path):
    images = [FITS] * 5 + [GAUDI_IMAGE.format("1.20.0")]
    jobs = "".join(
        f"  j{n}: {{runs-on: gaudi2, container: '{i}', steps: [{{run: a}}]}}\n" for n, i in enumerate(images)
    )
    out = audit(tmp_path, f"on: push\njobs:\n{jobs}").out
    assert out.startswith(f"{FILE}:8: mismatch:")
    assert (out.count("[no-timeout]"), out.count("fix: add timeout-minutes")) == (1, 1)
    assert "  also in 5 other jobs: nightly.yml:4, nightly.yml:5, nightly.yml:6 and 2 more\n" in out
    assert out.splitlines()[-1].startswith(
        "6 accelerator jobs in 1 workflow: 13 findings; 6 compared with a runner, 0 guarded. To guard 6 more, add"
    )
    assert "360" not in out


def test_saying_what_was_not_covered_does_not_fail_a_strict_audit(tmp_path):
    text = workflow(f"runs-on: gaudi3\ntimeout-minutes: 5\nsteps: [{ACTION}, {{run: a}}]")
    result = audit(tmp_path, text, "--strict")
    assert (result.code, "[untracked-runner]" in result.out) == (0, True)
