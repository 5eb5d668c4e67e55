import json
import textwrap

import pytest

from ci_matrix.core.findings import worst
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import VENDORS, parse_output
from tests.support.machines import amd_static, amd_table, hl_list, hl_table, npu_table, nvidia_csv
from tests.support.samples import read_table

KINDS = {"amd": "rocm", "gaudi": "gaudi", "nvidia": "cuda", "xpu": "xpu"}
# A corrupt infoROM or a broken fan sensor does not stop a GPU from computing.
NOT_FAULTS = {"fail_inforom_470.txt": "warn", "fail_table_fan_err_525.txt": "warn"}
NOT_FAULTS.update(dict.fromkeys(("fail_ngc_banner.txt", "fail_fabricmanager_mismatch.txt"), "mismatch"))


def verdicts(reading):
    return {problem.verdict for problem in reading.problems}


def test_every_sample_gives_the_right_reading_or_the_right_fault(samples):
    rows = read_table(samples / "probes/INDEX.tsv")
    assert len(rows) > 70
    for row in rows:
        folder, name = row["file"].split("/")
        kind, rules = KINDS[folder], VENDORS[KINDS[folder]].rules
        reading = parse_output((samples / "probes" / row["file"]).read_text(encoding="utf-8"), kind)
        expected = {NOT_FAULTS.get(name, "runner-fault")} if name.startswith("fail") else set()
        assert (reading.host.kind, verdicts(reading)) == (kind, expected), name
        for field in ("driver", "firmware"):
            listed = row[f"{field}_version"]
            assert getattr(reading.host, field) == (None if listed == "unknown" else rules.comparable(field, listed)), (
                name
            )
        if row["device_count"] != "-":
            assert len(reading.devices) == int(row["device_count"]), name
        if row["model"] not in ("-", "gaudi2", "0x1002"):
            assert row["model"].startswith(reading.host.model.rstrip(".")), name


SPI, OS = "Firmware [SPI] Version : hl-gaudi2-{}-fw-53.1.1\n", "Firmware [OS] Version : hl-gaudi2-1.22.0-fw-61.0.0\n"
AIP = "[{}] AIP (accel) 0000:33:00.0\nProduct Name : HL-225\n"


@pytest.mark.parametrize(
    ("text", "host", "indices"),
    [
        (f"Attached AIPs : 1\n{AIP.format(3)}{OS}{SPI.format('1.18.0')}", ("HL-225", 1, None, "1.18.0"), ["3"]),
        (f"Attached AIPs : 8\n{AIP.format(0)}{OS}", ("HL-225", None, None, "1.22.0"), ["0"]),
        (OS + SPI.format("1.18.0") * 2, (None, None, None, "1.18.0"), ["0", "1"]),
        ("1.21.0-abc1234\n" + OS * 2, (None, None, "1.21.0", "1.22.0"), ["0"]),
        ("4, HL-325, 1.21.0-abc1234\n5, HL-325, 1.21.0-abc1234", ("HL-325", 2, "1.21.0", None), ["4", "5"]),
        ("HL-325\nHL-325", ("HL-325", 2, None, None), ["0", "1"]),
        ("module_id, name\n6, HL-325", ("HL-325", 1, None, None), ["0"]),
    ],
    ids=range(7),
)
def test_parts_of_hl_smis_output(text, host, indices):
    reading = parse_output(text, "gaudi")
    assert (reading.host, [device.index for device in reading.devices]) == (Host("gaudi", *host), indices)


def test_the_tools_own_version_and_the_nic_driver_are_not_the_hosts():
    host = parse_output(hl_table("1.18.0", tool="1.21.0"), "gaudi").host
    assert (host.driver, host.firmware, host.devices) == ("1.18.0", None, 8)


@pytest.mark.parametrize(
    "prefix", ["2026-03-01T00:23:45.1234567Z ", "tests\tRun hl-smi\t2026-03-01T00:23:45.1234567Z \x1b[0m"]
)
@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("gaudi", hl_table("1.18.0") * 2 + hl_list("1.18.0", ["1.17.1"] * 8)),
        ("cuda", nvidia_csv("550.120")),
        ("rocm", amd_static("6.14.14")),
        ("rocm", amd_table("6.19.14.31400100")),
    ],
)
def test_output_pasted_from_a_log_reads_the_same(kind, text, prefix):
    pasted = "".join(f"{prefix}{line}\r\n" for line in ["##[group]Run it", *text.splitlines(), "done"])
    reading = parse_output(pasted, kind)
    assert reading == parse_output(text, kind)
    assert reading.host.driver and reading.host.firmware and reading.host.devices in (2, 8)


def test_a_half_flashed_gaudi_is_a_fault_and_mixed_gpus_only_warn():
    assert verdicts(parse_output(hl_list("1.19.1", ["1.19.1", "1.18.0"]), "gaudi")) == {"runner-fault"}
    assert verdicts(parse_output(nvidia_csv("550.120", ["NVIDIA A40", "NVIDIA T400"]), "cuda")) == {"warn"}


@pytest.mark.parametrize(("action", "found"), [("None", set()), ("Drain P2P", {"warn"}), ("Reset", {"runner-fault"})])
def test_a_recovery_action(action, found):
    assert verdicts(parse_output(nvidia_csv("580.95.05", action=action), "cuda")) == found


def test_every_recent_capture_is_read_as_its_index_says(samples):
    folder = samples.parent / "cases/probes"
    for row in read_table(folder / "INDEX.tsv"):
        reading = parse_output((folder / row["file"]).read_text(encoding="utf-8"), "gaudi")
        read = [str(getattr(reading.host, name) or "") for name in ("kind", "driver", "devices", "model")]
        assert read == [row[name] for name in ("kind", "driver", "devices", "model")], row["file"]
        assert worst(verdicts(reading)) in row["health"].split("|"), row["file"]


def test_amd_smi_with_no_arguments():
    reading = parse_output(amd_table("6.19.14.31400100", 3), "rocm")
    assert reading.host == Host("rocm", "AMD Instinct MI300X", 3, "6.19.14.31400100", "00123456")
    assert [(device.index, device.memory_used) for device in reading.devices] == [("0", 290), ("1", 290), ("2", 290)]


def test_amd_smi_static_as_text():
    gpu = (
        "    ASIC:\n        MARKET_NAME: AMD Radeon Graphics\n        TARGET_GRAPHICS_VERSION: gfx1201\n"
        "    IFWI:\n        NAME: N/A\n        PART_NUMBER: 113-A1\n        VERSION: 023.008\n"
        "    DRIVER:\n        NAME: amdgpu\n        VERSION: 6.14.14\n\n"
    )
    host = parse_output(f"GPU: 0\n{gpu}GPU: 1\n{gpu}", "rocm").host
    assert host == Host("rocm", "AMD Radeon Graphics", 2, "6.14.14", "113-A1", "gfx1201")


def test_xpu_smi_with_no_arguments():
    text = (
        "|   Intel XPU-SMI v2.1    Driver: 17ABCDEF    Level Zero: 1.28.0   |\n"
        "|   0  Intel(R) Arc(TM) Pro B60   Off   | 0000:03:00.0   Off |  Disabled |\n"
        "| N/A    25C  60W / 200W                | 40MiB / 24480MiB   |   0%      |\n"
    )
    assert parse_output(text, "cuda").host == Host("xpu", "Intel(R) Arc(TM) Pro B60", 1, "17ABCDEF")


def test_xpu_smi_with_a_kernel_driver_in_its_banner_and_a_wrapped_name():
    text = (
        "|   Intel XPU-SMI v2.3    KMD Version: xeb_v7.2.0.1_261101.3   |\n"
        "|   UMD Version: 1.3.40000    Level Zero: 1.33.0   |\n"
        "|   0  Intel(R) Data Center    Off   | 0000:03:00.0   Off |  Disabled |\n"
        "|      GPU Max 1100                  |                    |           |\n"
        "| N/A    25C  60W / 200W             | 40MiB / 49152MiB   |   0%      |\n"
    )
    reading = parse_output(text, "cuda")
    assert reading.host == Host("xpu", "Intel(R) Data Center GPU Max 1100", 1, "xeb_v7.2.0.1_261101.3")
    assert reading.devices[0].memory_used == 40


@pytest.mark.parametrize("margin", ["    ", "\t", "> "])
@pytest.mark.parametrize("table", [amd_table("6.14.14"), npu_table("25.5.1"), hl_table("1.20.0")])
def test_a_table_that_was_indented_or_quoted_reads_the_same(table, margin):
    pasted = "It prints:\n" + textwrap.indent(table, margin)
    assert parse_output(pasted, "cuda") == parse_output(table, "cuda")


@pytest.mark.parametrize(("state", "at_fault"), [("normal", []), ("survivability mode", ["1"]), ("wedged", ["1"])])
def test_an_xpus_state_is_read_from_json_and_from_text(state, at_fault):
    states = enumerate(["normal", state])
    devices = [{"device_id": index, "device_name": "Arc", "device_state": said} for index, said in states]
    rows = "".join(
        "| {device_id}   | Device Name: Arc |\n|   | Device State: {device_state} |\n".format(**d) for d in devices
    )
    for text in (json.dumps({"device_list": devices}, indent=4), rows):
        reading = parse_output(text, "xpu")
        assert [index for problem in reading.problems for index in problem.devices or ()] == at_fault
        assert [problem.verdict for problem in reading.problems] == ["runner-fault"] * len(at_fault)


def test_another_vendors_output_is_read_as_its_own():
    assert parse_output(nvidia_csv("550.120"), "gaudi").host.kind == "cuda"


def test_other_text_is_no_reading():
    assert parse_output("total 0\n", "gaudi") is None
