"""An issue and the page speak of a pool and a node, since a pod is gone by morning."""

from ci_matrix.agent.record import DeviceFacts
from ci_matrix.core.findings import Finding, Verdict
from tests.support import records
from tests.support.cli import ci_matrix

FAULT = Finding.of("device-error", Verdict.RUNNER_FAULT, "GPU 0 is lost", "reset it")


def faults(hub, **facts):
    run = hub.workflow().run()
    for name, pod in [("a", "q9zl4"), ("b", "b8wz2")]:
        job = run.job(name, "failure", runner=f"lab-7fk2x-runner-{pod}", labels=["lab"])
        job.record(records.night(0, "runner-fault", runner=None, findings=[FAULT], steps=[], **facts))


def test_the_faults_of_two_pods_on_one_node_share_an_issue_that_names_it(hub, tmp_path):
    faults(hub, node="worker-3")
    hub.sweep(code=None)
    (issue,) = hub.issues
    assert issue["title"].endswith("pool lab on node worker-3") and "on `pool lab on node worker-3`" in issue["body"]
    ci_matrix(tmp_path, "report", "--out", "site", env=hub.env)
    page = (tmp_path / "site/index.html").read_text()
    assert "pool lab on node worker-3" in page and "q9zl4" not in page


def test_without_a_node_the_device_stands_for_it(hub):
    faults(hub, devices=[DeviceFacts("0", uuid="GPU-1f2e")])
    hub.sweep(code=None)
    assert [issue["title"].partition(": ")[2][-27:] for issue in hub.issues] == ["pool lab on device GPU-1f2e"]
