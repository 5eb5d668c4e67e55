"""One cell's route, as plain data. test_routing.py has what render and matrix make of it."""

import pytest

from ci_matrix.fleet.routing import RouteKind, make_plan
from ci_matrix.project.load import require_project
from tests.support.projects import project, runner, simple_job

# For a job of gaudi 1.20.
FITS, MAY_FIT, TOO_OLD = "1.20.0", "1.19.0", "1.18.0"
RESTS = "maintenance: new fans"


def machine(version, labels="", more=""):
    return runner(version, f"self-hosted, gaudi2, {labels}", more)


def route_of(folder, runners, job=None):
    (route,) = make_plan(require_project(project(folder, job, runners))).routes.values()
    return route


def names(runners):
    return "".join(each.name for each in runners)


@pytest.mark.parametrize(
    ("machines", "label", "reached", "avoided", "verdict"),
    [
        ([(FITS, "x"), (MAY_FIT, "y")], None, "ab", "", "warn"),
        ([(FITS, "y"), (MAY_FIT, "x"), (TOO_OLD,)], "y", "a", "c", "ok"),
        ([(FITS, "x"), (MAY_FIT, "y"), (MAY_FIT, "y"), (TOO_OLD,)], "y", "bc", "d", "warn"),
        ([(FITS, "y, x"), (TOO_OLD,)], "x", "a", "b", "ok"),
        ([(FITS, "x"), (FITS, "", RESTS)], "x", "a", "b", "ok"),
        ([(FITS,), (FITS, "x", RESTS)], None, "ab", "", "warn"),
        ([(FITS, "x, y"), (FITS, "x", RESTS), (TOO_OLD,)], "y", "a", "bc", "ok"),
        ([(FITS, "y"), (FITS, "x, y", RESTS), (TOO_OLD,)], "y", "ab", "c", "warn"),
        ([(FITS, "y"), (FITS, "x, y", RESTS), (FITS, "x", RESTS), (TOO_OLD,)], "y", "ab", "cd", "warn"),
        ([(FITS,), (FITS, "x", RESTS), (TOO_OLD,)], "x", "b", "c", "warn"),
    ],
    ids=range(10),
)
def test_the_label_that_is_added(tmp_path, machines, label, reached, avoided, verdict):
    route = route_of(tmp_path, {name: machine(*facts) for name, facts in zip("abcd", machines, strict=False)})
    assert (route.label, names(route.reached), names(route.avoided), route.verdict) == (
        label,
        reached,
        avoided,
        verdict,
    )


def test_a_runner_is_sure_only_if_all_that_the_job_needs_is_known(tmp_path):
    runners = {"a": machine(FITS, "x").replace("devices: 8", ""), "b": machine(FITS, "y"), "c": machine(TOO_OLD)}
    assert route_of(tmp_path, runners, simple_job("{image: next, devices: 2}")).label == "y"


def test_one_cell_with_no_runner_refuses_the_plan(tmp_path):
    job = simple_job("{targets: [{image: stable}, {image: next}, {name: c, image: next, runs-on: '${{ vars.A }}'}]}")
    plan = make_plan(require_project(project(tmp_path, job)))
    outcomes = [(route.outcome, bool(route.runs_on)) for route in plan.routes.values()]
    assert outcomes == [(RouteKind.ROUTED, True), (RouteKind.NONE_FITS, True), (RouteKind.COMPUTED, False)]
    assert plan.is_refused


@pytest.mark.parametrize(("more", "reached"), [("", "a"), (RESTS, "ab")])
def test_with_no_label_to_add_the_route_names_those_that_need_one(tmp_path, more, reached):
    route = route_of(tmp_path, {"a": machine(FITS, "", more), "b": machine(FITS, "", RESTS), "c": machine(TOO_OLD)})
    assert (route.outcome, route.verdict) == (RouteKind.INSEPARABLE, "mismatch")
    assert (names(route.reached), names(route.avoided)) == (reached, "c")
    groups = {verdict: names(group) for verdict, group in route.runners_by_verdict().items()}
    assert groups == ({"maintenance": "ab", "mismatch": "c"} if more else {"ok": "a", "mismatch": "c"})


@pytest.mark.parametrize(
    "job",
    [
        simple_job("{image: next, runs-on: '${{ vars.RUNNER }}', candidates: [gaudi2]}"),
        "uses: ./.github/workflows/b.yml\naccelerator: {image: next, runs-on: [gaudi2]}",
    ],
    ids=["computed", "called"],
)
def test_no_label_is_added_where_render_does_not_write_the_labels(tmp_path, job):
    assert route_of(tmp_path, {"a": machine(FITS, "x"), "b": machine(TOO_OLD)}, job).outcome is RouteKind.INSEPARABLE


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("other", "verdict"), [("y", "warn"), ("untracked", "unknown"), ("ubuntu-latest", "ok")])
def test_a_computed_runs_on_has_the_verdict_of_its_worst_branch(tmp_path, other, verdict, order):
    first, second = ["x", other][::order]
    container = "container: vault.habana.ai/gaudi-docker/1.20.0/ubuntu22.04/habanalabs/pytorch-installer-2.6.0"
    job = f"runs-on: ${{{{ vars.A && '{first}' || '{second}' }}}}\n{container}\naccelerator: {{}}\nsteps: [{{run: a}}]"
    route = route_of(tmp_path, {"a": machine(FITS, "x"), "b": machine(MAY_FIT, "y")}, job)
    assert (route.verdict, route.runs_on) == (verdict, None)
