import csv

import pytest

from ci_matrix.vendors.registry import VENDORS, parse_output
from tests.support.machines import amd_static, hl_list, hl_table, nvidia_csv

KINDS = {"amd": "rocm", "gaudi": "gaudi", "nvidia": "cuda", "xpu": "xpu"}
# A corrupt infoROM or a broken fan sensor does not stop a GPU from computing.
NOT_FAULTS = {"fail_inforom_470.txt": "warn", "fail_table_fan_err_525.txt": "warn"}
NOT_FAULTS.update(dict.fromkeys(("fail_ngc_banner.txt", "fail_fabricmanager_mismatch.txt"), "mismatch"))


def verdicts(reading):
    return {problem.verdict for problem in reading.problems}


def test_every_sample_gives_the_right_reading_or_the_right_fault(samples):
    with (samples / "probes/INDEX.tsv").open(encoding="utf-8") as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    assert len(rows) > 70
    for row in rows:
        folder, name = row["file"].split("/")
        kind, rules = KINDS[folder], VENDORS[KINDS[folder]].RULES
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


def test_another_vendors_output_is_read_as_its_own():
    assert parse_output(nvidia_csv("550.120"), "gaudi").host.kind == "cuda"


def test_other_text_is_no_reading():
    assert parse_output("total 0\n", "gaudi") is None
