"""Whether an overdue job counts as guarded, which spares it a cancel, and a mark too if it was started by hand."""

import pytest

from ci_matrix.diagnosis.workflow_files import guard_stops_hangs
from ci_matrix.project.yaml_nodes import parse_yaml
from tests.support.github_state import SHA, ago, stamp
from tests.support.records import night
from tests.watchdog.nights import asked_for, verdicts

PATH = ".github/workflows/nightly.yml"
NAMED = "{run: pytest, shell: 'ci-matrix guard -- bash -e {0}'}"


def steps(inputs="", step="{run: pytest}"):
    return f"runs-on: gaudi2, steps: [{{uses: acme/ci-matrix@v1, with: {{{inputs}}}}}, {step}]"


def file(inputs=""):
    return f"jobs: {{tests: {{{steps(inputs)}}}}}"


def overdue(hub, event="schedule", names=("tests",), hours=8):
    workflow = hub.workflow(cron="0 0 30 2 *", updated_at=stamp(ago(days=1)))
    for day in (1, 2, 3):
        earlier = workflow.run(hours_ago=24 * day)
        for name in names:
            earlier.job(name)
    run = workflow.run(hours_ago=hours, event=event)
    return [run.job(name, "in_progress") for name in names]


def recorded(job, guarded):
    return job.record(night(1, stage="preflight", guarded=guarded))


def treatment(hub):
    """Gives what the sweep made of the job: `spared`, `marked` or `cancelled`."""
    found = verdicts(hub.sweep("--cancel"))
    return "cancelled" if asked_for(hub, "cancel") else {"hung": "marked", "running": "spared"}[found[0]]


@pytest.mark.parametrize("event", ["schedule", "workflow_dispatch"])
@pytest.mark.parametrize(
    ("record", "text", "is_guarded"),
    [
        (True, file("on-hang: warn"), True),
        (False, file("guard-steps: all"), False),
        ("older", file("guard-steps: all"), True),
        ("older", file(), False),
        ("older", None, None),
        ("older", "jobs: [", None),
        ("broken", file("guard-steps: all"), True),
        ("broken", file("guard-steps: named"), False),
        ("broken", file(), None),
        ("only a step's name", file("guard-steps: all"), True),
        ("only a step's name", file("on-hang: warn"), False),
        ("only a step's name", None, None),
        ("none", file("guard-steps: all"), False),
    ],
)
def test_the_record_decides_and_then_the_file(hub, event, record, text, is_guarded):
    (job,) = overdue(hub, event)
    hub.files_at[SHA] = {PATH: text} if text else {}
    if record == "only a step's name":
        job["steps"].insert(0, job["steps"][0] | {"name": "Run acme/ci-matrix@v1", "status": "completed"})
    elif record == "broken":
        recorded(job, True).data = b"not a record"
    elif record != "none":
        recorded(job, None if record == "older" else record)
    by_hand = "spared" if is_guarded else "marked"
    scheduled = "cancelled" if is_guarded is False else "marked"
    assert treatment(hub) == (scheduled if event == "schedule" else by_hand)


@pytest.mark.parametrize(
    ("job", "is_guarded"),
    [
        (steps("guard-steps: all, on-hang: stop"), True),
        (steps("guard-steps: all, on-hang: warn"), False),
        (steps("guard-steps: all, on-hang: '${{ vars.ON_HANG }}'"), None),
        (steps("guard-steps: '${{ vars.STEPS }}'"), None),
        (steps(step=NAMED), True),
        (steps(step="{run: ci-matrix guard --on-hang warn -- pytest}"), False),
        (steps() + ", defaults: {run: {shell: 'ci-matrix guard -- sh {0}'}}", True),
        ("steps: [{uses: ./.github/actions/setup}, {run: pytest}]", None),
    ],
)
def test_what_a_file_says_of_an_older_action(job, is_guarded):
    workflow = parse_yaml(f"jobs: {{tests: {{{job}}}}}", PATH)
    assert guard_stops_hangs(workflow, workflow.get("jobs", "tests"), is_older_action=True) is is_guarded


@pytest.mark.parametrize(
    ("name", "jobs", "treated"),
    [
        ("tests (fp16)", f"tests: {{{steps()}}}, other: {{{steps('guard-steps: all')}}}", "cancelled"),
        ("Test fp16", f"a: {{name: 'Test ${{{{ matrix.kind }}}}', {steps()}}}", "cancelled"),
        ("tests", f"tests: {{{steps()}}}, b: {{name: tests, {steps('guard-steps: all')}}}", "marked"),
        ("renamed", f"tests: {{{steps()}}}", "marked"),
        ("call / tests", "call: {uses: ./called.yml}", "cancelled"),
        ("call / tests", "call: {uses: acme/other/.github/workflows/x.yml@v1}", "marked"),
    ],
)
def test_the_job_is_found_in_the_file_by_its_name(hub, name, jobs, treated):
    recorded(*overdue(hub, names=[name]), None)
    hub.files_at[SHA] = {PATH: f"jobs: {{{jobs}}}", "called.yml": file()}
    assert treatment(hub) == treated


@pytest.mark.parametrize(
    ("facts", "flags", "downloads"),
    [
        ({}, ["--cancel"], 1),
        ({}, [], 0),
        ({"hours": 1.5}, ["--cancel"], 0),
        ({"event": "workflow_dispatch"}, [], 1),
        ({"event": "workflow_dispatch", "hours": 1.5}, [], 0),
    ],
)
def test_a_record_is_fetched_only_where_it_matters(hub, facts, flags, downloads):
    artifact = recorded(*overdue(hub, **facts), True)
    hub.fail("POST .*/issues", 403)  # an issue's comparison would fetch it too
    hub.sweep(*flags)
    assert len(asked_for(hub, f"{artifact['id']}/zip")) == downloads


def test_a_large_matrix_is_cancelled_only_once_every_row_was_read(hub):
    for job in overdue(hub, names=[f"tests ({row})" for row in range(15)]):
        recorded(job, False)
    assert [(treatment(hub), len(asked_for(hub, "/zip"))) for _ in range(2)] == [("marked", 10), ("cancelled", 5)]


def test_the_rows_that_were_read_spare_the_rest_of_their_matrix(hub):
    for job in overdue(hub, "workflow_dispatch", [f"tests ({row})" for row in range(15)]):
        recorded(job, True)
    assert verdicts(hub.sweep()).count("running") == 15 and len(asked_for(hub, "/zip")) == 10


def test_they_spare_no_other_job(hub):
    for job in overdue(hub, "workflow_dispatch", [f"{kind} (a)" for kind in "abcdefghijk"]):
        recorded(job, True)
    assert verdicts(hub.sweep()).count("hung") == 1
