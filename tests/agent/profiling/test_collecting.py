"""What profiled steps leave in a job, with shell scripts in the place of training."""

import json
import os
import sys

import pytest

from tests.support.action import Job

pytestmark = pytest.mark.slow

# It writes a trace as PyTorch does, with its own process and host, after it has lived as long as an import takes.
WRITER = """\
import json, os, platform, sys, time
time.sleep(1.5)
os.makedirs(os.environ["WHERE"], exist_ok=True)
for name, host, pid in [("own", platform.node(), os.getpid()), ("peer", "node-2", 7), ("other", platform.node(), 1)]:
    header = {"distributedInfo": {"backend": "gloo", "rank": len(name), "world_size": 8}, "host_name": host}
    with open(os.path.join(os.environ["WHERE"], name + ".json"), "w") as file:
        json.dump({**header, "traceEvents": [{"ph": "M", "pid": pid}]}, file)
"""


@pytest.fixture
def job(tmp_path):
    for name in ("work", "tmp"):
        (tmp_path / name).mkdir()
    return Job(tmp_path / "work", HF_TOKEN="also-in-hiding", TMPDIR=str(tmp_path / "tmp"), HOME=str(tmp_path / "tmp"))


def kept(job):
    profile = job.folder / "temp/ci-matrix/profile"
    return sorted(path.relative_to(profile).as_posix() for path in profile.glob("run-*/**/*") if path.is_file())


def test_a_profile_and_settings_reach_the_record_even_after_a_hang(job):
    (job.folder / "ds.json").write_text('{"zero_optimization": {"stage": 3}, "comet": {"api_key": "in-hiding"}}')
    (job.folder / "old_trace.json").touch()
    job.preflight(profile="true", settings="ds.json", stall_timeout="2s", upload_output="true")
    job.step(
        "mkdir -p out/iteration_5; touch out/iteration_5/rank0_trace.json.gz; echo 'step: 20  loss: 7.5  tps: 7,282'; "
        'echo $HF_TOKEN | tee "$TORCH_TRACE/dedicated_log_torch_trace_x.log"; '
        """echo '{"tp": 2, "token": "in-hiding"}' >"$CI_MATRIX_SETTINGS_FILE"; """
        "RANK=0 WORLD_SIZE=8 sleep 1000",
        CI_MATRIX_STEP="Train",
    )
    record = job.finish("failure")
    assert (record.verdict, record.metrics["loss"]) == ("hung", 7.5)
    assert record.settings == {"zero_stage": 3, "tensor_parallel_size": 2, "world_size": 8, "data_parallel_size": 4}
    assert kept(job) == [
        "run-1-train/compile/dedicated_log_torch_trace_x.log",
        "run-1-train/metrics.json",
        "run-1-train/out/iteration_5/rank0_trace.json.gz",
    ]
    assert "7,282" in job.read("GITHUB_STEP_SUMMARY") and "profile-artifact=" in job.read("GITHUB_OUTPUT")
    assert "hiding" not in job.uploaded() + job.finished.stdout


@pytest.mark.parametrize(("name", "is_empty"), [("dedicated_log_torch_trace_x.log", False), ("other.log", True)])
def test_a_profile_is_not_called_empty_for_a_compile_log_that_is_withheld(job, name, is_empty):
    job.preflight(profile="true")
    job.step(f'echo private >"$TORCH_TRACE/{name}"')
    job.finish()
    assert ("The profile is empty" in job.read("GITHUB_STEP_SUMMARY")) == is_empty
    assert "profile-artifact=" not in job.read("GITHUB_OUTPUT")


def test_by_default_a_profile_has_traces_metrics_and_the_operations_of_graphs_but_no_log(job):
    def graph(side, operation):
        header = json.dumps({"artifact": {"name": f"{side}_fusion"}, "has_payload": ""})
        code = f"""x: "f32[4, 4]" = {operation}(a, 'private', "it's private");  # code: login("private")"""
        return f"V0524 12:48:48.170000 1 f.py:6] {header}\n\t# File: private.py\n\t{code}\n"

    (job.folder / "log").write_text(graph("before", "mm") + graph("after", "addmm"))
    job.preflight(profile="true")
    job.step(
        """echo '{"traceEvents": []}' >rank0_trace.json; echo 'step: 2  loss: 7.5 private' | tee traceback.json; """
        'cp log "$TORCH_TRACE/dedicated_log_torch_trace_rank_0_x.log"',
        CI_MATRIX_STEP="Train",
    )
    assert job.finish().metrics["loss"] == 7.5 and "::warning" not in job.finished.stdout
    assert kept(job) == ["run-1-train/metrics.json", "run-1-train/rank0_trace.json"]
    assert """+x: "f32[4, 4]" = addmm(a, '...', '...');""" in job.uploaded() and "private" not in job.uploaded()
    assert "compile log rank 0: left out" in job.read("GITHUB_STEP_SUMMARY")


def test_a_compile_log_that_is_left_out_does_not_cost_a_job_with_storage_its_links(job):
    job.preflight(profile="true", plan=json.dumps({"traces": {"url-prefix": "https://s.acme.com"}}))
    done = job.step('touch rank0_trace.json "$TORCH_TRACE/dedicated_log_torch_trace_rank_0_x.log"')
    summary = job.read("GITHUB_STEP_SUMMARY")
    assert "guard-error" not in done.stdout
    assert "compile log rank 0: left out" in summary and summary.count("?url=https://s.acme.com/") == 1


def test_settings_alone_get_the_world_size_and_keep_no_profile(job):
    (job.folder / "ds.json").write_text("{}")
    job.preflight(settings="ds.json")
    job.step("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 sleep 1.5; touch rank0_trace.json")
    assert job.finish().settings == {"world_size": 4, "data_parallel_size": 4}
    assert not (job.folder / "temp/ci-matrix/profile").exists()


def test_two_runs_in_a_row_stay_apart_and_the_one_that_diverged_is_recorded(job):
    job.preflight(profile="true", upload_output="true")
    first = job.step("echo a >rank0_trace.json; touch rank1_trace.json; echo 'step: 9  loss: nan'", CI_MATRIX_STEP="A")
    job.step("echo b >rank0_trace.json; echo 'step: 20  loss: 2.5  tps: 10'", CI_MATRIX_STEP="B")
    assert job.step("true").stdout == ""
    record, profile = job.finish(), job.folder / "temp/ci-matrix/profile"
    assert [name for name in kept(job) if "trace" in name] == [
        "run-1-a/rank0_trace.json",
        "run-1-a/rank1_trace.json",
        "run-2-b/rank0_trace.json",
    ]
    assert [(profile / f"run-{run}/rank0_trace.json").read_text() for run in ("1-a", "2-b")] == ["a\n", "b\n"]
    assert (record.metrics, record.non_finite_metrics) == ({"step": 9}, {"loss": "nan"})
    assert json.loads((profile / "metrics.json").read_text()) == {"step": 9, "loss": "nan"}
    assert "::warning title=ci-matrix::The loss is nan at step 9" in first.stdout
    assert "**The loss is nan at step 9" in job.read("GITHUB_STEP_SUMMARY") and "::warning" not in job.finished.stdout


@pytest.mark.parametrize(
    "how", ["cd ../outside; touch rank3_trace.json; :", "sh script", "touch link/rank3_trace.json"]
)
def test_a_trace_in_a_folder_that_the_command_names_is_collected(job, tmp_path, how):
    (tmp_path / "outside").mkdir()
    (job.folder / "link").symlink_to(tmp_path / "outside")
    (job.folder / "script").write_text(f'name=rank3; touch "{tmp_path}/outside/${{name}}_trace.json"')
    job.preflight(profile="true")
    job.step(how, CI_MATRIX_STEP="A")
    assert kept(job) == [f"run-1-a/elsewhere{tmp_path}/outside/rank3_trace.json"]


def test_on_shared_storage_only_the_commands_own_traces_are_taken_and_linked(job, tmp_path):
    (job.folder / "writer.py").write_text(WRITER)
    (tmp_path / "storage").mkdir()
    traces = {"url-prefix": "https://s.acme.com/ci", "path-prefix": str(tmp_path / "storage")}
    job.preflight(profile="true", plan=json.dumps({"traces": traces}))
    job.step(f"{sys.executable} writer.py", WHERE=str(tmp_path / "storage/night (1)"))
    assert [os.path.basename(name) for name in kept(job)] == ["own.json", "peer.json"]  # noqa: PTH119
    lines = [line for line in job.read("GITHUB_STEP_SUMMARY").splitlines() if line.startswith("- trace")]
    assert [line.partition(":")[0] for line in lines] == ["- trace rank 3", "- trace rank 4"]
    assert lines[0].endswith("(https://ui.perfetto.dev/#!/?url=https://s.acme.com/ci/night%2520%25281%2529/own.json)")
    assert job.finish().settings["world_size"] == 8


def test_a_trace_that_may_be_another_jobs_is_left_out_with_a_word(job, tmp_path):
    job.preflight(profile="true")
    code = "import os, time; open(os.environ['TMPDIR'] + '/' + 'a_trace.json', 'w'); print('step: 1  loss: 2.0')"
    done = job.step(f'{sys.executable} -c "{code}; time.sleep(1.5)"')
    assert f"{tmp_path}/tmp/a_trace.json and any traces beside it were left out" in done.stdout
    assert not [name for name in kept(job) if "trace" in name]


@pytest.mark.parametrize(("steps", "reason"), [(["true"], "run torch.profiler"), ([], "no step ran under the guard")])
def test_a_job_that_collects_nothing_says_why(job, steps, reason):
    job.preflight(profile="true")
    for script in steps:
        job.step(script)
    job.finish()
    assert reason in job.finished.stdout.partition("::warning")[2] and reason in job.read("GITHUB_STEP_SUMMARY")


def test_a_step_that_copies_traces_to_storage_adds_their_links_and_no_second_run(job, tmp_path):
    (job.folder / "writer.py").write_text(WRITER)
    (tmp_path / "storage").mkdir()
    traces = {"url-prefix": "https://s.acme.com", "path-prefix": str(tmp_path / "storage")}
    job.preflight(profile="true", guard_steps="all", plan=json.dumps({"traces": traces}))
    job.plain_step(f"{sys.executable} writer.py --tensor-parallel-size 2", WHERE="out")
    before = kept(job)
    assert job.plain_step("cp -r out backup").stdout == ""
    job.plain_step(f"cp -r out {tmp_path}/storage/night-7")
    assert kept(job) == before and len(before) == 3
    assert job.read("GITHUB_STEP_SUMMARY").count("?url=https://s.acme.com/night-7/") == 3
    assert job.finish().settings["data_parallel_size"] == 4


def test_a_guard_within_a_guarded_step_leaves_the_profile_to_that_step(job):
    (job.folder / "train.sh").write_text("ci-matrix guard -- touch rank0_trace.json")
    job.preflight(profile="true", guard_steps="all")
    job.plain_step("sh train.sh", CI_MATRIX_STEP="A")
    assert kept(job) == ["run-1-a/rank0_trace.json"]


def test_a_trace_is_kept_once_under_any_name_and_in_a_hidden_folder(job, tmp_path):
    (job.folder / "a").write_text('{"distributedInfo": {"rank": 1}, "traceEvents": []}')
    (tmp_path / "alias").symlink_to(tmp_path)
    job.preflight(profile="true")
    job.step(
        f"mkdir .out lora_rank8; cp a .out/b; gzip <a >lora_rank8/c.trace; ls /{job.folder} {tmp_path}/alias/work // /",
        CI_MATRIX_STEP="A",
    )
    lines = [line for line in job.read("GITHUB_STEP_SUMMARY").splitlines() if line.startswith("- trace")]
    assert lines == ["- trace rank 1: `run-1-a/_out/b`", "- trace rank 1: `run-1-a/lora_rank8/c.trace`"]


def test_a_loss_with_no_step_reaches_the_record_and_the_summary(job):
    job.preflight(profile="true")
    assert "\n::warning title=ci-matrix::The loss is nan at the end" in job.step("printf 'loss: nan'").stdout
    assert job.finish().non_finite_metrics == {"loss": "nan"}
