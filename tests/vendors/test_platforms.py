"""Jetson, MIG, names that are cut short, and what the tools print in place of a value."""

import pytest

from ci_matrix.core.findings import worst
from ci_matrix.vendors.fit import judge_software, same_model
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.registry import parse_output
from tests.support.job_logs import step
from tests.support.machines import amd_table
from tests.support.samples import read_table

RULE = "+---------------------------------------+\n"


def table(name="NVIDIA H100 80GB HBM3", bus="00000000:1B:00.0 Off", ecc="0", mig="Disabled", slices=None):
    text = (
        "| NVIDIA-SMI 570.86.15    Driver Version: 570.86.15    CUDA Version: 12.8 |\n"
        f"|   0  {name:<30} On  | {bus} | {ecc:>20} |\n"
        "| N/A   30C    P0    70W /  700W |   9000MiB /  81559MiB |      0%      Default |\n"
        f"|                                |                       | {mig:>20} |\n{RULE}"
    )
    rows = [
        f"|  0    {n}   0   {n}  |  9MiB / {size}MiB | 16  0 | 1  0 |\n{RULE}" for n, size in enumerate(slices or ())
    ]
    return text if slices is None else f"{text}| MIG devices:   |\n{''.join(rows) or '|  No MIG devices found |'}"


def query(name="NVIDIA A30", volatile="DRAM Uncorrectable : 0", mig="Disabled", slices=()):
    memory = "    FB Memory Usage\n        Total : {} MiB\n        Used : 9 MiB\n"
    return (
        f"Driver Version : 535.54.03\nAttached GPUs : 1\nGPU 00000000:1B:00.0\n    Product Name : {name}\n"
        f"    MIG Mode\n        Current : {mig}\n{''.join(map(memory.format, (*slices, 24576)))}"
        f"    ECC Errors\n        Volatile\n            {volatile}\n        Aggregate\n"
        "            DRAM Uncorrectable : 7\n"
    )


def xml(volatile="<dram_uncorrectable>0</dram_uncorrectable>", mig="Disabled", slices=()):
    memory = "<fb_memory_usage><total>{} MiB</total><used>9 MiB</used></fb_memory_usage>"
    return (
        '<attached_gpus>1</attached_gpus><gpu id="0:1B"><product_name>NVIDIA A30</product_name>'
        f"<current_mig>{mig}</current_mig>{''.join(map(memory.format, (*slices, 24576)))}"
        f"<volatile>{volatile}</volatile><aggregate><dram_uncorrectable>7</dram_uncorrectable></aggregate>"
    )


def messages(text):
    return [f"{problem.verdict}: {problem.message}" for problem in parse_output(text, "cuda").problems]


def test_the_platforms_of_the_cases(samples):
    folder = samples.parent / "cases/platforms"
    for row in read_table(folder / "INDEX.tsv"):
        reading = parse_output((folder / row["file"]).read_text(encoding="utf-8"), "gaudi")
        read = [str(getattr(reading.host, name)) for name in ("kind", "driver", "devices", "model")]
        assert read == [row[name] for name in ("kind", "driver", "devices", "model")], row["file"]
        assert worst(problem.verdict for problem in reading.problems) == row["health"], row["file"]


@pytest.mark.parametrize("text", [table(), table(ecc="Off", mig="N/A"), query(), xml()], ids=range(4))
def test_a_whole_healthy_gpu(text):
    assert (messages(text), parse_output(text, "cuda").host.slices) == ([], None)


@pytest.mark.parametrize(
    "text",
    [
        table(ecc="2"),
        query(volatile="SRAM Uncorrectable SEC-DED : 1"),
        query(volatile="Single Bit\n  Total : 0\n Double Bit\n  Total : 4"),
        xml("<dram_uncorrectable>1</dram_uncorrectable>"),
        xml("<single_bit><total>0</total></single_bit><double_bit><total>4</total></double_bit>"),
    ],
    ids=range(5),
)
def test_uncorrected_errors_in_each_format(text):
    assert messages(text) == ["warn: GPU 0 has had uncorrected memory errors since the driver was loaded"]


def test_corrected_errors_are_no_problem():
    assert messages(query(volatile="Single Bit\n  Total : 9\n Double Bit\n  Total : 0")) == []
    assert messages(query(volatile="DRAM Correctable : 9")) == []


def test_an_error_is_no_model():
    text = query(name="Unknown Error")
    assert (messages(text), parse_output(text, "cuda").host.model) == (
        ["runner-fault: GPU 0 reads Unknown Error"],
        None,
    )


@pytest.mark.parametrize("output", [table, query, xml])
def test_mig_in_each_format(output):
    reading = parse_output(output(mig="Enabled", slices=(11968, 5952)), "cuda")
    assert (reading.host.slices, reading.host.devices, reading.problems) == (("11968 MiB", "5952 MiB"), 1, ())
    assert reading.devices[0].memory_used is None  # it may be a neighbour's
    assert messages(output(mig="Enabled", slices=())) == [
        "warn: GPU 0 is in MIG mode with no instance, so nothing can run on it"
    ]


@pytest.mark.parametrize("error", ["ERR!", "[Unknown Error]", "[Timeout]"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_error_for_a_tables_name_is_a_fault_also_among_no_break_spaces(error, encoding):
    saved = table(name=error).replace("  ", " \xa0").encode(encoding)
    assert messages(saved.decode(errors="replace")) == [f"runner-fault: GPU 0 reads {error}"]


def test_a_table_that_ends_before_its_slices_does_not_say_that_there_are_none():
    assert messages(table(mig="Enabled")) == []


@pytest.mark.parametrize(
    ("readings", "verdict"),
    [
        ("ERR!  ERR! ERR!  ERR! / ERR! | 0MiB / 81559MiB | ERR!", "runner-fault"),
        ("ERR!  30C  P0  ERR! / 700W | 0MiB / 81559MiB | 0%", "warn"),
        ("[N/A]  30C  P0  ERR! / 700W | 0MiB / 81559MiB | 0%", "warn"),
        ("N/A  30C  P0  70W / 700W | Unknown Error | 0%", "warn"),
    ],
)
def test_errors_in_a_tables_row(readings, verdict):
    text = table().replace(" N/A   30C    P0    70W /  700W |   9000MiB /  81559MiB |      0%", readings)
    assert [message.partition(":")[0] for message in messages(text)] == [verdict]


@pytest.mark.parametrize(
    "text",
    [
        "0, NVIDIA A30, 550.54.15\n1, [Unknown Error], 550.54.15",
        "NVIDIA A30, 24576 MiB\n[Timeout], [Timeout]\n[INFO], and more, words",
        "[Unknown Error], 550.54.15\n[Unknown Error], 550.54.15\nnvidia-smi has ended",
    ],
)
def test_a_dead_gpu_in_rows_with_no_header(text):
    reading = parse_output(text, "cuda")
    assert (reading.host.devices, {problem.verdict for problem in reading.problems}) == (2, {"runner-fault"})


@pytest.mark.parametrize(
    ("rows", "next_line"),
    [
        ("name, driver_version, vbios_version\nNVIDIA A30, 550.54.15, 92.00", "12 passed, 1 skipped, 3 warnings"),
        ("name, driver_version\nNVIDIA A30, 550.54.15", "CUDA 12.4, torch 2.5.1"),
        ("name\nNVIDIA A30", "Done"),
        ("GPU 0: NVIDIA A30 (UUID: GPU-1)", "tests/test_a.py::test_parse[GPU is lost] PASSED"),
        ("GPU 0: NVIDIA A30 (UUID: GPU-1)", "+ grep -q 'No devices were found' smi.txt"),
        ("GPU 0: NVIDIA A30 (UUID: GPU-1)", step("set -x\n! grep 'No devices were found' smi.txt")),
    ],
    ids=range(6),
)
def test_a_logs_other_lines_are_neither_gpus_nor_faults(rows, next_line):
    reading = parse_output(f"{rows}\n{next_line}\n", "cuda")
    assert (reading.host.devices, reading.problems) == (1, ())


@pytest.mark.parametrize(
    ("cells", "verdict"),
    [
        ("[Timeout], [Timeout], [N/A], 30 %, 0", "runner-fault"),
        ("[Timeout], [Timeout], 70.00 W, 30 %, 0", "warn"),
        ("1 MiB, [Timeout], [N/A], [Timeout], [Timeout]", "warn"),
    ],
)
def test_a_gpu_is_dead_once_two_readings_fail_and_no_sensor_answers(cells, verdict):
    header = "name, memory.used, temperature.gpu, power.draw, fan.speed, ecc.errors.uncorrected.volatile.total"
    assert [message.partition(":")[0] for message in messages(f"{header}\nNVIDIA A30, {cells}")] == [verdict]


def test_a_model_of_any_name_is_a_gpu():
    assert parse_output("index, name, vbios_version\n0, Tegra, 1.0\n1, Graphics Device, 1.0", "cuda").host.devices == 2


def test_what_a_step_prints_in_a_group_of_its_own_is_read():
    assert messages("##[group]Run nvidia-smi\nNo devices were found\n##[endgroup]\n" + step("true"))


def test_uncorrected_errors_in_amd_smis_table():
    reading = parse_output(amd_table("6.14.14").replace("41 C    0 ", "41 C    37", 1), "rocm")
    assert [(problem.devices, problem.verdict) for problem in reading.problems] == [(("0",), "warn")]


def test_a_jetson_that_tells_only_its_tools_version():
    assert (
        parse_output("| NVIDIA-SMI 540.3.0    Driver Version: N/A    CUDA Version: 12.2 |", "cuda").host.driver
        == "540.3.0"
    )


def test_a_gpu_with_no_bus():
    host = parse_output(table("Orin (nvgpu)", bus="N/A              N/A", ecc="N/A", mig="N/A"), "cuda").host
    assert (host.model, host.devices) == ("Orin (nvgpu)", 1)


@pytest.mark.parametrize(
    ("driver", "release", "verdict"),
    [
        ("540.4.0", "12.6.1", "ok"),
        ("540.4.0", "12.8", "warn"),
        ("540.2.0", "12.6", "warn"),
        ("545.23", "12.6", "warn"),
        ("580.00", "13.0", "ok"),
    ],
)
def test_a_jetsons_driver_runs_a_later_cuda_than_its_number_suggests(driver, release, verdict):
    assert judge_software(Software("cuda", release), Host("cuda", "Orin (nvgpu)", 1, driver)).verdict == verdict


@pytest.mark.parametrize(
    ("wanted", "actual", "is_same"),
    [
        ("RTX PRO 6000", "NVIDIA RTX PRO 6000 Blac...", True),
        ("H100", "NVIDIA RTX PRO 6000 Blac...", False),
        ("RTX PRO 6000 Blackwell Server Edition", "NVIDIA RTX PRO 6000 Blac...", None),
        ("H100", "NVIDIA A100-SXM...", False),
        ("Tesla V100-SXM2...", "NVIDIA A100-SXM4-80GB", False),
        ("RTX4090", "NVIDIA GeForce RTX 4090 La...", True),
        ("RTX A6000", "NVIDIA RTX A6...", None),
    ],
)
def test_a_name_that_is_cut_short_still_tells_the_family(wanted, actual, is_same):
    assert same_model("cuda", wanted, actual) is is_same


@pytest.mark.parametrize(("wanted", "is_same"), [("gaudi2", True), ("gaudi3", False), ("HL-225", False)])
def test_an_hl_288_is_a_gaudi2(wanted, is_same):
    assert same_model("gaudi", wanted, "HL-288E") is is_same


@pytest.mark.parametrize("release", ["6.8.0-45-generic", "6.12.12+bpo-amd64", "5.14.0-427.el9.x86_64", "6.10.5.arch1"])
@pytest.mark.parametrize(
    "form",
    ['{"system": {"Driver version": "%s"}, "card0": {}}', "ROCm\nDriver version: %s", "AMDSMI | amdgpu version: %s"],
)
def test_a_kernels_release_is_not_read_as_amdgpus_version(form, release):
    assert parse_output(form % release, "rocm").host.driver is None
    assert parse_output(form % "6.12.12", "rocm").host.driver == "6.12.12"
