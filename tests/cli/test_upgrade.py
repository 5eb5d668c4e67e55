"""Planning an upgrade with check-firmware."""

import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.projects import project, runner, simple_job, snapshot, workflow


def sending(folder, *software, runners=None):
    targets = ", ".join(f"{{software: {each}}}" for each in software)
    return project(folder, simple_job(f"{{targets: [{targets}]}}"), runners)


def cuda(driver, model="RTX 4090"):
    return f"kind: cuda\nmodel: {model}\nlabels: [self-hosted, gaudi2]\ndriver: {driver}"


def check(folder, *args):
    return ci_matrix(folder, "check-firmware", *(args or ["--all"]), "--format", "json")


def said(result, rule):
    return [finding["message"] for finding in result.json["findings"] if finding["rule"] == rule]


@pytest.mark.parametrize("flags", [["--driver"], ["--firmware"], ["--driver", "1.19.1", "--firmware"]])
def test_what_a_version_would_unblock(tmp_path, flags):
    before, result = snapshot(sending(tmp_path, "gaudi 1.20.0")), check(tmp_path, "--all", *flags, "1.19.1")
    assert said(result, "upgrade-unblocks") == ["runner-x: driver and firmware 1.19.1 would unblock gaudi 1.20.0"]
    assert result.code == 0 and not said(result, "upgrade-neutral") and snapshot(tmp_path) == before


def test_firmware_that_is_not_of_the_drivers_release_stays(tmp_path):
    sending(tmp_path, "gaudi 1.20.0", runners={"a": runner().replace("driver: 1.18.0", "driver: 1.19.0")})
    result = check(tmp_path, "--all", "--driver", "1.20.0")
    assert result.code == 1 and said(result, "upgrade-neutral") and not said(result, "upgrade-breaks")


def test_what_a_version_would_break_in_hand_written_workflows_too(tmp_path):
    job = "runs-on: gaudi2\ncontainer: nvidia/cuda:13.0.0-devel\nsteps: [{run: a}]"
    sending(tmp_path, "cuda 12.4", runners={"a": cuda("580.65.06")})
    write_files(tmp_path, {".github/workflows/mine.yml": workflow(job)})
    result = check(tmp_path, "--all", "--driver", "550.90.07")
    (broken,) = (finding for finding in result.json["findings"] if finding["rule"] == "upgrade-breaks")
    assert result.code == 1 and broken["file"] == ".github/workflows/mine.yml" and "cuda 13.0" in broken["message"]
    (tmp_path / "workflows/nightly.yml").unlink()
    assert check(tmp_path, "--all", "--driver", "590.44.01").code == 0


def test_each_runner_is_shown_the_line_that_sends_it_the_software(tmp_path):
    for name in "ab":
        job = f"runs-on: {name}\ncontainer: nvidia/cuda:13.0.0-devel\nsteps: [{{run: a}}]"
        own = cuda("570.86.15").replace("gaudi2", name)
        write_files(tmp_path, {f".github/workflows/{name}.yml": workflow(job), f"runners/{name}.yaml": own})
    findings = check(tmp_path, "--all", "--driver", "580.65.06").json["findings"]
    places = {each["runner"]: each["file"] for each in findings if each["rule"] == "upgrade-unblocks"}
    assert places == {"a": ".github/workflows/a.yml", "b": ".github/workflows/b.yml"}


def test_a_version_that_starts_or_ends_a_doubt_is_not_called_neutral(tmp_path):
    sending(tmp_path, "cuda 13.0", runners={"new": cuda("580.65.06", "H100"), "old": cuda("550.90.07", "H100")})
    lower, higher = check(tmp_path, "new", "--driver", "550.90.07"), check(tmp_path, "old", "--driver", "580.65.06")
    assert said(lower, "upgrade-breaks") == ["new: driver 550.90.07 may break cuda 13.0"] and lower.code == 0
    assert said(higher, "upgrade-unblocks") == ["old: driver 580.65.06 would end the doubt about cuda 13.0"]


def test_a_version_of_which_nothing_is_known_unblocks_nothing(tmp_path):
    result = check(sending(tmp_path, "gaudi 1.20.0"), "--all", "--driver", "2.0.0")
    assert said(result, "upgrade-neutral") and result.json["verdict"] == "unknown"


@pytest.mark.parametrize(("version", "name"), [("1.21.0", "g"), ("580.65.06", "c"), ("6.4", "r"), ("I915_25.1", "x")])
def test_in_a_mixed_fleet_a_version_is_for_one_vendor(tmp_path, version, name):
    runners = {"g": runner(), "c": cuda("550.90.07"), "r": "kind: rocm\nlabels: [r]", "x": "kind: xpu\nlabels: [x]"}
    result = check(sending(tmp_path, "gaudi 1.20.0", runners=runners), "--all", "--driver", version)
    assert [each["name"] for each in result.json["runners"]] == [name] and said(result, "upgrade-other-vendor")


@pytest.mark.parametrize(
    "args", [["--driver", "newest"], ["--driver", ""], ["--driver", "1.20", "--probe", "--update"]]
)
def test_bad_usage(tmp_path, args):
    result = ci_matrix(project(tmp_path), "check-firmware", "--all", *args)
    assert result.code == 2 and "--driver" in result.err


@pytest.mark.parametrize(
    ("host", "software", "advice"),
    [
        (runner(), ["gaudi 1.20.0", "gaudi 1.19.0"], "; driver and firmware 1.19.1 would serve everything"),
        (runner(), ["gaudi 1.18.0", "gaudi 1.23.0"], "; no one version is known to serve everything"),
        (cuda("535.104.05"), ["cuda 12.8", "cuda 13.0", "gaudi 1.20"], "; driver 580.65.06 would serve everything"),
        (
            runner(),
            ["gaudi 1.20.0", "gaudi 1.18.0, requires: {driver: '<1.19'}"],
            "; no one version serves everything that it is sent (gaudi 1.20.0, gaudi 1.18.0)",
        ),
    ],
    ids=range(4),
)
def test_a_mismatch_names_one_version_for_all_images(tmp_path, host, software, advice):
    findings = check(sending(tmp_path, *software, runners={"a": host})).json["findings"]
    (mismatch,) = (each for each in findings if each["verdict"] == "mismatch" and each["rule"] != "other-vendor")
    assert advice in mismatch["fix"] and sum("everything" in each["fix"] for each in findings) == 1


def test_one_image_needs_no_such_advice(tmp_path):
    assert "everything" not in check(sending(tmp_path, "gaudi 1.20.0")).out
