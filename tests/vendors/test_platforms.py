"""Jetson, MIG, names that are cut short, and what the tools print in place of a value."""

import csv

import pytest

from ci_matrix.core.findings import worst
from ci_matrix.vendors.fit import judge_software, same_model
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.registry import parse_output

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
    with (folder / "INDEX.tsv").open(encoding="utf-8") as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    assert rows
    for row in rows:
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


def test_a_table_that_ends_before_its_slices_does_not_say_that_there_are_none():
    assert messages(table(mig="Enabled")) == []


def test_a_gpu_with_no_bus():
    host = parse_output(table("Orin (nvgpu)", bus="N/A              N/A", ecc="N/A", mig="N/A"), "cuda").host
    assert (host.model, host.devices) == ("Orin (nvgpu)", 1)


@pytest.mark.parametrize(
    ("driver", "release", "verdict"),
    [("540.4.0", "12.6.1", "ok"), ("540.4.0", "12.8", "warn"), ("540.2.0", "12.6", "warn"), ("545.23", "12.6", "warn")],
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
