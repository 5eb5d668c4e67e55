"""`guard --profile` outside any job, and then `traces` and `export` on what it leaves."""

import csv
import json
import sys
import venv

from tests.support.cli import ci_matrix, ci_matrix_process, write_files


def profile(folder, script, out="p"):
    done = ci_matrix_process(folder, "guard", "--profile", out, "--", "sh", "-ec", script)
    assert done.code == 0, done.err
    return done


def test_it_leaves_a_record_that_exports(tmp_path):
    write_files(tmp_path, {"ds.json": "{zero_optimization: {stage: 2}} # a comment"})
    profile(tmp_path, "echo 'step: 3  loss: 2.5'; : deepspeed --num_gpus 2 train.py --deepspeed_config ds.json")
    assert ci_matrix(tmp_path, "export", "p", "--to", "csv").code == 0
    (row,) = csv.DictReader((tmp_path / "ci-matrix-runs.csv").read_text().splitlines())
    assert [row[name] for name in ("verdict", "loss", "zero_stage", "data_parallel_size")] == [
        "passed",
        "2.5",
        "2",
        "2",
    ]


def test_a_reused_folder_holds_one_run_and_keeps_the_earlier_ones_aside(tmp_path):
    write_files(tmp_path, {"p/notes.txt": "mine"})
    profile(tmp_path, "touch rank0_trace.json p/rank1_trace.json; echo 'step: 3  loss: 2.5'")
    profile(tmp_path, "touch rank2_trace.json; echo second")
    listing = ci_matrix(tmp_path, "traces", "p").out
    assert [line for line in listing.splitlines() if "rank" in line] == ["trace rank 2: p/rank2_trace.json"]
    assert "p/earlier" in listing and ci_matrix(tmp_path, "traces", "p/earlier/1").out.count("trace rank") == 2
    assert (tmp_path / "p/output.log").read_text() == "second\n" and (tmp_path / "p/notes.txt").exists()
    assert not (tmp_path / "p/metrics.json").exists()
    losses = [json.loads((tmp_path / run / "record.json").read_text())["metrics"] for run in ("p", "p/earlier/1")]
    assert losses == [{}, {"step": 3, "loss": 2.5}]


def test_a_folder_of_the_first_release_is_set_aside_but_never_the_working_folder(tmp_path):
    write_files(tmp_path, dict.fromkeys(["p/output.log", "p/rank0_trace.json", "output.log", "a_trace.json"], "x"))
    profile(tmp_path, "true")
    profile(tmp_path, "true", out=".")
    assert (tmp_path / "p/earlier/1/rank0_trace.json").exists() and (tmp_path / "a_trace.json").exists()


def test_the_versions_are_those_of_an_environment_that_the_command_activates(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    metadata = f"env/lib/python3.{sys.version_info.minor}/site-packages/torch-1.2.3.dist-info/METADATA"
    write_files(tmp_path, {metadata: "Name: torch\nVersion: 1.2.3\n"})
    profile(tmp_path, ". env/bin/activate; python -c 'import time; time.sleep(1.5)'")
    assert json.loads((tmp_path / "p/record.json").read_text())["packages"] == {"torch": "1.2.3"}


def test_collecting_nothing_says_why(tmp_path):
    said = profile(tmp_path, "true").err
    assert "no profiler trace was written" in said and "torch.compile did not run" in said


def test_a_profile_that_cannot_be_written_is_said_and_the_command_stays_green(tmp_path):
    assert "are incomplete: [Errno 21] Is a directory" in profile(tmp_path, "mkdir p/output.log").err


def test_the_users_own_files_in_the_folder_are_not_overwritten(tmp_path):
    write_files(tmp_path, {"p/record.json": "mine"})
    profile(tmp_path, "echo also mine >p/metrics.json; echo 'step: 3  loss: 2.5'")
    assert [(tmp_path / "p" / name).read_text() for name in ("earlier/1/record.json", "metrics.json")] == [
        "mine",
        "also mine\n",
    ]


def test_the_command_can_add_settings_and_hears_of_a_configuration_that_was_not_read(tmp_path):
    write_files(tmp_path, {"ds.json": '{\n"a" 1}'})
    script = """echo '{"tp": 2}' >"$CI_MATRIX_SETTINGS_FILE"; printf 50%%; : deepspeed --num_gpus 8 --deepspeed """
    assert (
        "\nci-matrix guard: some run settings were not recorded: gone.json"
        in profile(tmp_path, script + "gone.json").err
    )
    said = profile(tmp_path, script + "ds.json").err
    assert said.startswith("\n") and "were not recorded: ds.json:2: it is not a JSON or Hjson object" in said
    assert json.loads((tmp_path / "p/record.json").read_text())["settings"]["data_parallel_size"] == 4
    assert not list(tmp_path.glob("p/.compile-*"))
