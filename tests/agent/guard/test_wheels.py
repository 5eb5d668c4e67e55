"""Which Pythons run tests or a training. test_recheck.py has them stopped in a job."""

import pytest

from ci_matrix.agent.guard.wheels import is_tests_or_training


@pytest.mark.parametrize(
    "arguments",
    [
        "-m pytest tests",
        "/venv/bin/pytest -x",
        "-u -W error -X dev test/run_test.py",
        "-m coverage run -m unittest",
        "-m torch.distributed.run --nproc-per-node 8 x.py",
        "/venv/bin/deepspeed x.py",
        "-m torchtitan.train",
        "finetune.py",
        "attention_test.py",
    ],
)
def test_these_do(arguments):
    assert is_tests_or_training(arguments.split(), {})


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "-m pip install pytest",
        "-c pytest",
        "-m pytest --collect-only",
        "/venv/bin/pytest --version",
        "setup.py build_ext",
        "-m sphinx docs train",
        "prepare_test_data.py",
        "train_test_split.py",
        "constraints.py",
    ],
)
def test_these_do_not(arguments):
    assert not is_tests_or_training(arguments.split(), {})


def test_a_rank_trains_unless_the_whole_job_has_its_variables(monkeypatch):
    assert is_tests_or_training(["main.py"], {"RANK": "0"})
    monkeypatch.setenv("RANK", "0")
    assert not is_tests_or_training(["main.py"], {"RANK": "0"})
