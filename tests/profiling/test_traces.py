import gzip
import hashlib
import json
import subprocess
import sys

import pytest
import requests

from ci_matrix.agent.profiling.compile_logs import diff_passes
from tests.support.cli import ci_matrix, write_files

FILES = dict.fromkeys(
    [f"p/traces/iteration_{iteration}/rank{rank}_trace.json.gz" for iteration in (10, 5) for rank in (10, 2)]
    + ["p/memory_snapshot/iteration_5/rank2_memory_snapshot.pickle", "p/output.log"],
    b"never opened",
)


def dump(name, graph):
    record = {"artifact": {"name": name}, "frame_id": 0, "has_payload": hashlib.md5(graph.encode()).hexdigest()}
    return f"V0524 12:48:48.170000 1234 file.py:689] {json.dumps(record)}\n" + "".join(
        f"\t{line}\n" for line in graph.split("\n")
    )


LOG = "".join(
    dump(*pair)
    for pair in [
        ("before_dce", "a\nb"),
        ("after_dce", "a"),
        ("before_noop", "a"),
        ("after_noop", "a"),
        ("before_dce", "a"),
        ("after_dce", "c\nd"),
    ]
)


def test_one_line_for_each_rank_and_iteration_and_no_link_without_a_place_to_serve_from(tmp_path):
    out = ci_matrix(write_files(tmp_path, FILES), "traces", "p").out
    heads = [line.partition(":")[0] for line in out.splitlines()]
    assert heads[:4] == [f"trace iteration {iteration} rank {rank}" for iteration in (5, 10) for rank in (2, 10)]
    assert heads[4] == "memory snapshot iteration 5 rank 2" and "://" not in out


@pytest.mark.parametrize(
    ("settings", "link"),
    [
        ("{url-prefix: 'https://s.acme.com/ci/'}", "https://ui.perfetto.dev/#!/?url=https://s.acme.com/ci/traces/"),
        (
            "{url-prefix: 'https://s.acme.com', path-prefix: ., perfetto: 'https://ui.acme.com'}",
            "https://ui.acme.com/#!/?url=https://s.acme.com/p/traces/",
        ),
        ("{url-prefix: 'http://s.acme.com'}", "http://s.acme.com/traces/"),
        ("{url-prefix: 'https://s.acme.com', path-prefix: /elsewhere}", "p/traces/"),
    ],
)
def test_only_links_that_can_work(tmp_path, settings, link):
    out = ci_matrix(write_files(tmp_path, {**FILES, "ci-matrix.yaml": f"traces: {settings}"}), "traces", "p").out
    assert out.startswith(f"trace iteration 5 rank 2: {link}iteration_5/rank2_trace.json.gz\n")


def test_a_presigned_prefix_is_refused(tmp_path):
    assert ci_matrix(write_files(tmp_path, FILES), "traces", "p", "--url-prefix", "https://s.acme.com/?sig=1").code == 2


def test_the_server_serves_those_files_alone(tmp_path):
    write_files(tmp_path, {**FILES, "secret": "x"})
    (tmp_path / "p/rank9_trace.json").symlink_to(tmp_path / "secret")
    with subprocess.Popen(
        [sys.executable, "-m", "ci_matrix", "traces", "p", "--serve"], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            lines = list(iter(lambda: server.stdout.readline() or "Serving until Ctrl-C.\n", "Serving until Ctrl-C.\n"))
            url = lines[1].strip().partition("?url=")[2]
            reply = requests.get(url, timeout=10)
            assert (reply.content, reply.headers["Access-Control-Allow-Origin"]) == (
                b"never opened",
                "https://ui.perfetto.dev",
            )
            others = [
                f"http://127.0.0.1:9001/{path}" for path in ("", "output.log", "rank9_trace.json", "%2e%2e/secret")
            ]
            assert {requests.get(other, timeout=10).status_code for other in others} == {404}
            assert requests.get(url, headers={"Host": "evil.example"}, timeout=10).status_code == 404
            assert "9001" in ci_matrix(tmp_path, "traces", "p", "--serve").err
        finally:
            server.kill()


def test_repeated_passes_are_paired_by_order(tmp_path):
    passes = diff_passes(write_files(tmp_path, {"log": LOG}) / "log", tmp_path / "diffs")
    assert [(path.name, path.read_text().split("@@\n")[1]) for _, path in passes.diffs] == [
        ("001_dce.diff", " a\n-b\n"),
        ("003_dce.diff", "-a\n+c\n+d\n"),
    ]
    assert (passes.unchanged, passes.warnings) == (["noop"], [])


@pytest.mark.parametrize("lost", [1, 3, 20])
def test_a_cut_off_log_gives_what_it_holds_with_a_warning(tmp_path, lost):
    passes = diff_passes(write_files(tmp_path, {"log": LOG[:-lost]}) / "log", tmp_path / "diffs")
    assert len(passes.diffs) == 1 and "cut off" in passes.warnings[0]


def test_a_trace_under_any_name_is_labelled_with_the_rank_that_it_states(tmp_path):
    def trace(rank):
        header = {"deviceProperties": [{"id": 0}], "distributedInfo": {"backend": "nccl", "rank": rank}}
        return json.dumps({**header, "traceEvents": [{"args": {"rank": 9}}]}).encode()

    files = {
        "p/host_77.17983.pt.trace.json.gz": gzip.compress(trace(1)),
        "p/profile.json": trace(0),
        "p/config.json": b'{"rank": 5}',
        "p/broken.json.gz": b"\x1f\x8b",
    }
    assert ci_matrix(write_files(tmp_path, files), "traces", "p").out.splitlines()[:-1] == [
        "trace rank 0: p/profile.json",
        "trace rank 1: p/host_77.17983.pt.trace.json.gz",
    ]


def test_a_jobs_runs_are_listed_one_after_the_other(tmp_path):
    files = {f"p/artifact/{run}/rank{rank}_trace.json": "" for run in ("run-1-step-5", "run-2-b") for rank in (0, 1)}
    lines = ci_matrix(write_files(tmp_path, files), "traces", "p").out.splitlines()[:4]
    assert [line.partition(":")[0] for line in lines] == [f"run {n}, trace rank {r}" for n in (1, 2) for r in (0, 1)]


@pytest.mark.parametrize(("name", "said"), [("fx_graph_cache_hit", "warm compile cache"), ("other", "no graph passes")])
def test_a_log_without_passes_says_why(tmp_path, name, said):
    (warning,) = diff_passes(write_files(tmp_path, {"log": dump(name, "{}")}) / "log", tmp_path / "diffs").warnings
    assert said in warning
