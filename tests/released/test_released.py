"""What each release wrote still opens, and what it offered is still there.

Each folder here is named for a release's commit, and holds what that release wrote. Never edit or render them again.
"""

import json
import shutil
from pathlib import Path

import click
import pytest
import yaml

from ci_matrix.agent.hook.install import HookSettings, read_settings
from ci_matrix.agent.record import dump_record, read_record
from ci_matrix.cli.main import cli
from ci_matrix.rules import rule_table
from tests.support.cli import CHECKOUT, ci_matrix

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.yaml"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "release"))


@pytest.fixture
def interface(release):
    return yaml.safe_load((release / "interface.yaml").read_text())


def lost(old, new, where=""):
    """The places at which `new` lacks or changes something of `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in lost(old[key], new.get(key), f"{where}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), where)
    return [] if old == new else [f"{where}: {old!r} became {new!r}"]


def test_a_project_gives_the_same_cells(release):
    cells = ci_matrix(release / "project", "matrix", "--format", "json").json["include"]
    assert lost(json.loads((release / "matrix.json").read_text()), cells) == []


def test_rendering_again_keeps_each_jobs_id_name_and_runner(release):
    def checks():
        workflows = {path.name: yaml.safe_load(path.read_text()) for path in (release / "project/rendered").iterdir()}
        return {
            (file, job_id): (job.get("name"), job["runs-on"])
            for file, workflow in workflows.items()
            for job_id, job in workflow["jobs"].items()
        }

    before = checks()
    assert ci_matrix(release / "project", "render").code == 0
    assert checks() == before
    assert ci_matrix(release / "project", "render", "--check").code == 0


def test_run_records_open_whole(release):
    paths = sorted((release / "records").iterdir())
    assert paths
    for path in paths:
        assert lost(json.loads(path.read_bytes()), json.loads(dump_record(read_record(path.read_bytes())))) == []


@pytest.mark.parametrize("verdict", ["passed", "hung", "mismatch"])
def test_a_run_record_is_explained_with_its_verdict(release, verdict):
    explained = ci_matrix(release, "explain", f"records/{verdict}.json", "--format", "json").json
    assert [job["verdict"] for job in explained["jobs"]] == [verdict]


def test_every_command_keeps_its_flags(interface):
    for name, flags in interface["commands"].items():
        command = cli.get_command(click.Context(cli), name)
        assert set(flags) <= {flag for option in command.params for flag in option.opts}, name


def test_every_action_keeps_its_inputs(interface):
    for file, inputs in interface["action inputs"].items():
        assert set(inputs) <= set(yaml.safe_load((CHECKOUT / file).read_text())["inputs"]), file


def test_every_command_keeps_its_json_keys(release, interface):
    for command, keys in interface["JSON keys"].items():
        assert set(keys) <= set(ci_matrix(release / "project", *command.split(), "--format", "json").json), command


def test_every_rule_keeps_its_id(interface):
    assert set(interface["rules"]) - rule_table().keys() == set()


SECOND = Path(__file__).with_name("b518029")


def test_an_installed_hook_is_read_upgraded_and_removed(tmp_path):
    runner = Path(shutil.copytree(SECOND / "runner", tmp_path / "runner"))
    limits = {"on-hang": "stop", "stall-timeout": "20m"}
    assert read_settings(runner / "ci-matrix-hook") == HookSettings("warn", limits, "true")
    assert "/opt/actions-runner/mine.sh" in ci_matrix(tmp_path, "hook", "install", "runner").out
    assert ci_matrix(tmp_path, "hook", "uninstall", "runner").code == 0
    assert (
        runner / ".env"
    ).read_text() == "LANG=C.UTF-8\nACTIONS_RUNNER_HOOK_JOB_STARTED=/opt/actions-runner/mine.sh\n"


def test_a_profile_is_listed_and_exported(tmp_path):
    shutil.copytree(SECOND / "profile", tmp_path / "profile")
    assert "trace rank 0" in ci_matrix(tmp_path, "traces", "profile").out
    assert ci_matrix(tmp_path, "export", "profile/record.json", "--to", "csv").code == 0
    assert "7.5" in (tmp_path / "ci-matrix-runs.csv").read_text()
