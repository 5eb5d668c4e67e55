"""Each back end's real library, offline and in an empty network namespace."""

import csv
import json
import os
import struct
import subprocess
import sys
import zipfile

import pytest

from tests.support.cli import ci_matrix
from tests.support.records import night, save

SECRET = "hunter2-hunter2"
OFFLINE = {"WANDB_MODE": "offline", "COMET_START_ONLINE": "0"}


@pytest.fixture
def record(tmp_path):
    settings = {"zero_stage": 3, "precision": "bf16", "api_key": SECRET, "offload_param": SECRET}
    return save(
        tmp_path, night(1, runner="=cmd|' /C calc'!A0", settings=settings, metrics={"loss": 7.5}, python="3.12.3")
    )[0]


def export(record, *args, env=OFFLINE):
    folder = record.parents[1]
    clean = {name: text for name, text in os.environ.items() if not name.startswith(("WANDB", "COMET"))}
    command = [
        "unshare",
        "--map-root-user",
        "--net",
        sys.executable,
        "-m",
        "ci_matrix",
        "export",
        record,
        "--out",
        "out",
        *args,
    ]
    return subprocess.run(
        command,
        cwd=folder,
        env={**clean, "HOME": str(folder), **env},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )


def test_csv_has_one_row_for_a_run_and_no_formula(record, tmp_path):
    for path in (record, record, *save(tmp_path, night(2))):
        assert ci_matrix(tmp_path, "export", path, "--to", "csv", "--out", "runs.csv").code == 0
    text = (tmp_path / "runs.csv").read_text()
    first, _ = csv.DictReader(text.splitlines())
    assert (first["zero_stage"], first["driver"], first["verdict"], first["tensor_parallel_size"]) == (
        "3",
        "1.18.0",
        "passed",
        "",
    )
    assert first["runner"].startswith("'=") and SECRET not in text


def test_csv_leaves_someone_elses_file_alone_even_if_it_has_one_line(record, tmp_path):
    (tmp_path / "runs.csv").write_text("name,score\n")
    assert ci_matrix(tmp_path, "export", record, "--to", "csv", "--out", "runs.csv").code == 3
    assert (tmp_path / "runs.csv").read_text() == "name,score\n"


def test_versions_and_a_loss_that_is_not_finite_are_exported(tmp_path):
    (path,) = save(tmp_path, night(1, python="3.12.3", non_finite_metrics={"loss": "nan", "tflops": "=1+1"}))
    assert ci_matrix(tmp_path, "export", path, "--to", "csv", "--out", "runs.csv").code == 0
    (row,) = csv.DictReader((tmp_path / "runs.csv").read_text().splitlines())
    assert (row["python"], row["torch"], row["loss"], row["tflops"]) == ("3.12.3", "2.5.1", "nan", "")


@pytest.mark.system
def test_tensorboard(record, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert [export(record, "--to", "tensorboard", "--join", "train").returncode for _ in range(2)] == [0, 0]
    events = EventAccumulator(str(tmp_path / "out/train")).Reload()
    assert [event.value for event in events.Scalars("ci-matrix/zero_stage")] == [3]
    assert events.Tensors("ci-matrix/driver/text_summary")[0].tensor_proto.string_val == [b"`1.18.0`"]


def wandb_config(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, config = path.read_bytes(), 7, {}
    assert SECRET.encode() not in data and len(data) < 32768  # one block, so no record is split
    while position + 7 <= len(data):
        (length,) = struct.unpack_from("<H", data, position + 4)
        for item in Record.FromString(data[position + 7 : position + 7 + length]).config.update:
            config[item.key or "/".join(item.nested_key)] = json.loads(item.value_json)
        position += 7 + length
    return config


@pytest.mark.system
@pytest.mark.parametrize(("flags", "prefix"), [([], ""), (["--join", "train7"], "ci-matrix/")])
def test_wandb(record, tmp_path, flags, prefix):
    done = export(record, "--to", "wandb", *flags)
    (path,) = tmp_path.glob("out/wandb/offline-run-*/*.wandb")
    assert done.returncode == 0 and ("train7" in path.name) == bool(flags), done.stderr
    assert "sent" not in done.stdout and path.parent.samefile(tmp_path / done.stdout.split("wandb sync ")[1].strip())
    config = wandb_config(path)
    assert (config[prefix + "torch"], config[prefix + "python"]) == ("2.5.1", "3.12.3")
    assert [config.get(prefix + name) for name in ("zero_stage", "driver", "verdict", "tensor_parallel_size")] == [
        3,
        "1.18.0",
        "passed",
        None,
    ]


@pytest.mark.system
def test_comet(record, tmp_path):
    done = export(record, "--to", "comet")
    assert done.returncode == 0, done.stderr
    assert "sent" not in done.stdout
    with zipfile.ZipFile(tmp_path / done.stdout.split("comet upload ")[1].strip()) as archive:
        text = archive.read("messages.json").decode()
    payloads = [json.loads(line)["payload"] for line in text.splitlines()]
    sent = {each["param"]["paramName"]: each["param"]["paramValue"] for each in payloads if "param" in each}
    assert (sent["zero_stage"], sent["driver"], sent["verdict"]) == (3, "1.18.0", "passed") and SECRET not in text


@pytest.mark.system
@pytest.mark.parametrize("mode", ["no-such-mode", "disabled"])
def test_one_back_end_failing_does_not_stop_the_others(record, tmp_path, mode):
    done = export(record, "--to", "wandb,csv", env={"WANDB_MODE": mode})
    assert done.returncode == 3 and "wandb failed" in done.stderr and (tmp_path / "out/ci-matrix-runs.csv").exists()
    assert "Traceback" not in done.stderr
