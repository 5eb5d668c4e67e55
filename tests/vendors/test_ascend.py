import pytest

from ci_matrix.agent.probe import installed_software, probe
from ci_matrix.core.findings import Verdict
from ci_matrix.vendors.fit import find_drift, judge_software, same_model
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.vendors.registry import VENDORS, kind_hinted, parse_output, parse_software, software_of_image
from tests.support.machines import npu_table, path_with, script


@pytest.mark.parametrize(
    ("reference", "software"),
    [
        ("quay.io/ascend/cann:8.5.2-a3-ubuntu22.04-py3.11", "ascend 8.5.2"),
        ("ascendai/cann:8.1.RC1.alpha002-910b-openeuler22.03-py3.10", "ascend 8.1.rc1.alpha002"),
        ("mirror.acme.com/base/cann:9.1.0-beta.1-310p-ubuntu22.04-py3.11", "ascend 9.1.0-beta.1"),
        ("quay.io/ascend/verl:verl-8.3.rc1-910b-ubuntu22.04-py3.11-latest", "ascend 8.3.rc1"),
        ("acme/sglang:main-cann8.5.0-a3", "ascend 8.5.0"),
        ("quay.io/ascend/vllm-ascend:v0.10.0rc1", "ascend"),
        ("acme/scanner:8.1", "None"),
        ("acme/ascender:8.1", "None"),
    ],
)
def test_the_release_in_a_name(reference, software):
    assert str(software_of_image(reference)) == software


@pytest.mark.parametrize(
    ("release", "driver", "verdict"),
    [
        ("9.1.1", "25.5.1", "ok"),
        ("9.1.0-beta.1", "26.0.RC2", "ok"),
        ("9.1.0", "25.0.rc1.1", "mismatch"),
        ("9.0.0", "25.0.rc1.1", "ok"),
        ("8.5.0", "25.2.0", "unknown"),
        ("8.1.RC1", "24.1.0", "unknown"),
        ("9.10.0", "25.5.1", "unknown"),
        ("9.1.0", None, "unknown"),
    ],
)
def test_cann_on_a_driver(release, driver, verdict):
    assert judge_software(parse_software(f"ascend {release}"), Host("ascend", driver=driver)).verdict == verdict


@pytest.mark.parametrize(("covered", "verdict"), [("8.1", "ok"), ("8.1.RC1", "ok"), ("8.2.rc1", "unknown")])
def test_a_teams_line_covers_releases_that_are_not_all_numbers(covered, verdict):
    rule = TeamRule(parse_software(f"ascend {covered}"), (), Verdict.OK, "seen", "ci-matrix.yaml:3")
    assert (
        judge_software(parse_software("ascend 8.1.rc1"), Host("ascend", driver="24.1.rc3"), [rule]).verdict == verdict
    )


@pytest.mark.parametrize(
    ("recorded", "drifts"), [("24.1.RC3", False), ("24.1", False), ("24.1.rc3.7.1", False), ("24.1.rc2", True)]
)
def test_drift(recorded, drifts):
    assert bool(find_drift(Host("ascend", driver=recorded), Host("ascend", driver="24.1.rc3.7"))) is drifts


@pytest.mark.parametrize(("chips_per_card", "indices"), [(1, ["4", "5", "6", "7"]), (2, ["0", "1", "2", "3"])])
def test_a_device_is_a_chip_and_the_driver_is_not_the_tools_version(chips_per_card, indices):
    reading = parse_output(npu_table("25.0.rc1.1", chips_per_card=chips_per_card, first_card=4) * 2, "cuda")
    assert (reading.host, reading.problems) == (Host("ascend", "910B3", 4, "25.0.rc1.1"), ())
    assert [(device.index, device.memory_used) for device in reading.devices] == [(index, 3400) for index in indices]


@pytest.mark.parametrize(("ids", "indices"), [("89", ["8", "9"]), ("  ", ["0", "1"])])
def test_two_chips_of_a_card_are_told_apart_with_or_without_numbers_of_their_own(ids, indices):
    rows = (f"| 4  310P3 | OK | NA |\n| {chip}  {own} | 0000:01:00.0 | NA |\n" for chip, own in enumerate(ids))
    reading = parse_output("npu-smi 23.0.0\n" + "".join(rows), "ascend")
    assert [(device.index, device.memory_used) for device in reading.devices] == [(index, None) for index in indices]


def test_a_probe_goes_no_further_than_the_tool_answers():
    def answering(table):
        return lambda *words: "dcmi module initialize failed. ret is -8005" if "board" in words else table

    assert [VENDORS["ascend"].probe(answering(text)) for text in ("", npu_table("25.5.1"))] == ["", npu_table("25.5.1")]


@pytest.mark.parametrize(("health", "verdict"), [("Warning", "warn"), ("Alarm", "warn"), ("Critical", "runner-fault")])
def test_health(health, verdict):
    (problem,) = parse_output(npu_table("25.5.1", ["OK", health]), "ascend").problems
    (index,) = problem.devices
    assert (index, problem.verdict) == ("1", verdict)


def test_a_tool_that_cannot_reach_the_devices_is_a_fault():
    assert parse_output("dcmi module initialize failed. ret is -8005\n", "ascend").is_faulty


def test_a_probe_asks_the_first_card_for_its_firmware(tmp_path, monkeypatch):
    board = '[ "$*" = "info -t board -i 4" ] && { printf "\\tFirmware Version      : 7.8.0.6.201\\n"; exit; }\n'
    tool = script(npu_table("25.5.1", first_card=4)).replace("\n", f"\n{board}", 1)
    monkeypatch.setenv("PATH", path_with(tmp_path, {"npu-smi": tool}))
    assert probe().host == Host("ascend", "910B3", 4, "25.5.1", "7.8.0.6.201")


@pytest.mark.parametrize("home", ["usr/local/Ascend/ascend-toolkit/latest", "opt/cann"])
def test_the_installed_cann(tmp_path, monkeypatch, home):
    monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/cann")
    (tmp_path / home / "aarch64-linux").mkdir(parents=True)
    (tmp_path / home / "aarch64-linux/ascend_toolkit_install.info").write_text("innerversion=V1\nversion=8.2.RC1\n")
    assert str(installed_software("ascend", tmp_path)) == "ascend 8.2.RC1"


def test_models_labels_and_container_options():
    assert [same_model("ascend", "910B", model) for model in ("910B3", "310P3")] == [True, False]
    assert [kind_hinted("label", label) for label in ("linux-aarch64-a2-4", "npu", "input")] == [
        "ascend",
        "ascend",
        None,
    ]
    assert (
        VENDORS["ascend"]
        .rules.options_for(2)
        .startswith("--device /dev/davinci0 --device /dev/davinci1 --device /dev/davinci_")
    )
