import json

import pytest

from ci_matrix.agent.profiling.settings import launch_settings, read_settings
from tests.support.programs import CHECKOUT

BATCHES = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}


def read(folder, configuration, added=None, world_size=None):
    text = configuration if isinstance(configuration, str) else json.dumps(configuration)
    (folder / "ds.json").write_bytes(text.encode())
    (folder / "added.json").write_text(json.dumps(added or {}))
    launched = launch_settings(None, {}, {}, world_size)[0]
    return read_settings(str(folder / "ds.json"), str(folder / "added.json"), launched)


@pytest.mark.parametrize(
    ("configuration", "settings"),
    [
        (
            BATCHES,
            {"train_batch_size": 64, "micro_batch_size": 2, "gradient_accumulation_steps": 4, "data_parallel_size": 8},
        ),
        (
            {
                "train_batch_size": "auto",
                "bf16": {"enabled": "auto"},
                "fp16": {"enabled": False},
                "pipeline": {"stages": "auto"},
            },
            {},
        ),
        (
            {
                "zero_optimization": {"stage": 0, "cpu_offload": True, "offload_param": {"device": "nvme"}},
                "bfloat16": {"enabled": True},
            },
            {"zero_stage": 0, "offload_optimizer": "cpu", "offload_param": "nvme", "precision": "bf16"},
        ),
        ({"comet": {"api_key": "secret"}, "zero_optimization": {"offload_param": {"device": "secret"}}}, {}),
    ],
)
def test_deepspeed_settings(tmp_path, configuration, settings):
    assert read(tmp_path, configuration) == (settings, [])


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{ // why\r\n "url": "http://a/#b", /* "zero_optimization": 1, */\r\n'
        ' "zero_optimization": {"stage": 3, # was 2\r\n "offload_param": {"device": "cpu",},},\r\n}\r\n',
        "note: it's {not} an object # nor a comment\nzero_optimization: {\n stage: 3\n offload_param: {\n"
        "  device: cpu\n }\n}\nlong: '''\n  }\n  '''\n",
    ],
)
def test_a_configuration_is_read_as_hjson(tmp_path, text):
    assert read(tmp_path, text) == ({"zero_stage": 3, "offload_param": "cpu"}, [])


@pytest.mark.parametrize(
    ("text", "line"), [('{\n"a": 1,\n"b" 2}', 3), ('{\n"a": {\n', 3), ("[1]", 1), ("a:" + "[" * 100_000, 1)]
)
def test_a_broken_configuration_is_refused_with_its_line(tmp_path, text, line):
    settings, (problem,) = read(tmp_path, text)
    assert (settings, problem.line) == ({}, line)


@pytest.mark.parametrize(
    ("configuration", "added", "world_size", "size"),
    [
        ({"train_batch_size": "auto"}, None, None, None),
        ({"train_batch_size": "auto"}, None, 8, 8),
        ({"train_batch_size": "auto"}, {"world_size": 4}, 8, 4),
        ({"tensor_parallel": {"autotp_size": 4}}, None, 8, 2),
        ({"tensor_parallel": {"autotp_size": 3}}, None, 8, None),
        ({"expert_parallel": {"autoep_size": 4}}, None, 8, 8),
        ({"pipeline": {"stages": "auto"}}, None, 8, None),
        ({"pipeline": {"stages": "auto"}}, {"pp": 2, "tp": 2}, 8, 2),
        ({"train_batch_size": 4}, None, 8, None),
        ({"train_batch_size": 4}, {"tp": 2}, 8, 4),
        ({}, {"tp": 2}, 8, 4),
        ({}, {"tp": "2"}, 8, 4),
        ({}, {"dp": 1}, 8, 1),
        (BATCHES, None, 16, 8),
        (BATCHES, None, 2, 2),
        (BATCHES, {"tp": 2}, 8, 4),
        (BATCHES, {"micro_batch_size": 8}, None, 2),
        ({"train_batch_size": 64}, {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 4}, None, 4),
    ],
)
def test_the_data_parallel_size_follows_all_that_is_known(tmp_path, configuration, added, world_size, size):
    settings, problems = read(tmp_path, configuration, added, world_size)
    assert (settings.get("data_parallel_size"), problems) == (size, [])


def test_a_derived_size_makes_no_other_size_known(tmp_path):
    assert read(tmp_path, {}, world_size=8)[0] == {"world_size": 8, "data_parallel_size": 8}


def test_flags_override_the_file_that_a_launch_names():
    flags = {"parallelism.expert_parallel_degree": "2", "tensor_model_parallel_size": "2", "train_batch_size": "5"}
    settings, _ = launch_settings(CHECKOUT / "workflows/deepseek-v3.toml", flags, {"pp": 4, "dp_shard_cp": 9}, 16)
    sizes = [settings[f"{name}_parallel_size"] for name in ("expert", "tensor", "pipeline")]
    assert (sizes, settings["precision"], settings.get("train_batch_size")) == ([2, 2, 4], "bf16", None)


def test_a_trainers_flags_fill_what_the_file_leaves_to_auto(tmp_path):
    (tmp_path / "ds.json").write_text('{"gradient_accumulation_steps": "auto", "bf16": {"enabled": "auto"}}')
    flags = {"per_device_train_batch_size": "2", "gradient_accumulation_steps": "4", "bf16": "", "fp16": "False"}
    expected = {"micro_batch_size": 2, "gradient_accumulation_steps": 4, "precision": "bf16"}
    assert launch_settings(tmp_path / "ds.json", flags, {}, None) == (expected, [])


def test_torchtitan_settings(tmp_path):
    settings, problems = read_settings(str(CHECKOUT / "workflows/deepseek-v3.toml"), None)
    assert not problems
    assert {"data_parallel_size": 8, "expert_parallel_size": 4, "precision": "bf16"}.items() <= settings.items()
    (tmp_path / "a.toml").write_text(
        '[job]\nnote = """\n[parallelism]\ntensor_parallel_degree = 9\n"""\n'
        "[parallelism]\ndata_parallel_shard_degree = -1 # rest"
    )
    assert read_settings(str(tmp_path / "a.toml"), None) == ({}, [])
