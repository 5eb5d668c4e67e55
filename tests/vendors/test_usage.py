"""Reading what each device is doing. A machine is a mapping from each command to what it prints."""

import json

import pytest

from ci_matrix.vendors.registry import VENDORS

GPUS = "nvidia-smi --query-gpu=index,uuid,name,memory.used,memory.total,utilization.gpu,power.draw --format=csv"
APPS = "nvidia-smi --query-compute-apps=gpu_uuid,pid --format=csv"
CUDA = {
    GPUS: """\
index, uuid, name, memory.used [MiB], memory.total [MiB], utilization.gpu [%], power.draw [W]
0, GPU-aa, NVIDIA L4, 9100 MiB, 23034 MiB, 97 %, 68.25 W
1, GPU-bb, NVIDIA L4, 0 MiB, 23034 MiB, 0 %, 16.50 W
2, GPU-cc, NVIDIA L4, [N/A], [N/A], [N/A], [N/A]
""",
    APPS: "gpu_uuid, pid\nGPU-aa, 501\nGPU-aa, 502\nGPU-aa, 501\nGPU-cc, [N/A]\n",
}
GAUDI = {
    "hl-smi": """\
| HL-SMI Version:                              hl-1.21.0-fw-59.2.1.0          |
|   0  HL-225              N/A  | 0000:10:00.0     N/A |                   0  |
| N/A   51C   P0  410W /  600W  | 40000MiB /  98304MiB |    73%           40% |
|   1  HL-225              N/A  | 0000:11:00.0     N/A |                   0  |
| N/A   30C   N/A    90W / 600W |    768MiB / 98304MiB |     0%           N/A |
|   2  HL-225              N/A  | 0000:12:00.0     N/A |                   0  |
| N/A   30C   P0   N/A /  600W  | 50000MiB /  98304MiB |    N/A           50% |
| Compute Processes:                                               AIP Memory |
|  AIP       PID   Type   Process name                             Usage      |
|   0       501     C   python3                                 39232MiB
|   1        N/A   N/A    N/A                                      N/A        |
|   2        N/A   N/A    N/A                                      N/A        |
"""
}
NPU_CHIPS = """\
| npu-smi 25.2.0                   Version: 25.2.0                                               |
| 1     Ascend910           | OK            | 310.5       55                0    / 0             |
| 0     2                   | 0000:10:00.0  | 0           0    / 0          3400 / 65536         |
| 1     Ascend910           | OK            | -           54                0    / 0             |
| 1     3                   | 0000:11:00.0  | 64          0    / 0          41000/ 65536         |
| 2     Ascend910           | OK            | 170.0       35                0    / 0             |
| 0     4                   | 0000:12:00.0  | 0           0    / 0          3300 / 65536         |
"""
NPU_PROCESSES = """\
| NPU     Chip              | Process id    | Process name             | Process memory(MB)      |
| 1       1                 | 501           | python3                  | 37000                   |
| 1       1                 | 502           | python3                  | 600                     |
| No running processes found in NPU 2                                                            |
"""
ASCEND = {"npu-smi info": NPU_CHIPS + NPU_PROCESSES}
METRIC = "amd-smi metric --usage --power --mem-usage --json"
AMD_GPUS = [
    {
        "gpu": 0,
        "usage": {"gfx_activity": {"value": 0, "unit": "%"}},
        "power": {"socket_power": {"value": 140, "unit": "W"}},
        "mem_usage": {"total_vram": {"value": 65520, "unit": "MB"}, "used_vram": {"value": 9100, "unit": "MB"}},
    },
    {"gpu": 1, "usage": "N/A", "power": {"socket_power": "N/A"}, "mem_usage": {"used_vram": "N/A"}},
]
AMD_FIGURES = [("0", 9100, 0, 140, None), ("1", None, None, None, None)]
AMD_6_0 = {"gpu": 0, "usage": {"gfx_usage": 35}, "power": {"current_power": 90}, "mem_usage": {"used_vram": 12}}
CARD = {"GPU use (%)": "88", "VRAM Total Memory (B)": str(2**36), "VRAM Total Used Memory (B)": str(2**30)}
ROCM_SMI = {
    "rocm-smi --showuse --showpower --showmeminfo vram --json": json.dumps(
        {
            "card0": {**CARD, "Current Socket Graphics Package Power (W)": "520.0"},
            "card1": {**CARD, "Average Graphics Package Power (W)": "230.0"},
            "card2": {**CARD, "Average Graphics Package Power (W)": "N/A (Secondary die)"},
        }
    )
}
ROCM_SMI_FIGURES = [("0", 1024, 88, 520, None), ("1", 1024, 88, 230, None), ("2", 1024, 88, None, None)]
DUMP = "xpu-smi dump -d -1 -m 0,1,18 -n 1"
XPU_1 = {
    DUMP: """\
Timestamp, DeviceId, GPU Utilization (%), GPU Power (W), GPU Memory Used (MiB)
10:00:01.000,    0, 91.25, 402.10, 9100.55
10:00:01.000,    1,  N/A, 88.00, 40.12
""",
    "xpu-smi discovery -j": json.dumps(
        {"device_list": [{"device_id": n, "device_name": "Intel(R) Data Center GPU Max 1550"} for n in (0, 1)]}
    ),
    "xpu-smi ps -j": json.dumps(
        {
            "device_util_by_proc_list": [
                {"device_id": device, "process_id": pid, "process_name": name}
                for device, pid, name in [(0, 501, "python"), (0, 900, "xpu-smi"), (1, 900, "xpu-smi")]
            ]
        }
    ),
}
XPU_1_FIGURES = [("0", 9100, 91.25, 402.1, (501,)), ("1", 40, None, 88, ())]
XPU_2 = {
    DUMP: "The following arguments were not expected: -m -n",
    "xpu-smi": """\
|            Intel XPU-SMI v2.0    Driver: 0123456789ABCDEF0123456    Level Zero: 1.27.0             |
|   0  Intel(R) Arc(TM) B580   Off             | 0000:10:00.0      Off      |               Disabled |
| 30%    61C  150W / 380W                      | 9100MiB / 12216MiB         |     84%        Default |
| Processes:                                                                                         |
|     0         501     C      python3                                                      8800 MiB |
|     0         900     C      xpu-smi                                                       200 MiB |
""",
}

# A kind, a machine, and for each device its index, memory in use, utilization, power and holders.
MACHINES = {
    "cuda": ("cuda", CUDA, [("0", 9100, 97, 68.25, (501, 502)), ("1", 0, 0, 16.5, ()), ("2", None, None, None, None)]),
    "gaudi": ("gaudi", GAUDI, [("0", 40000, 73, 410, (501,)), ("1", 768, 0, 90, ()), ("2", 50000, None, None, None)]),
    "ascend": (
        "ascend",
        ASCEND,
        [("2", 3400, 0, 310.5, ()), ("3", 41000, 64, None, (501, 502)), ("4", 3300, 0, 170, ())],
    ),
    "amd-smi 7": ("rocm", {METRIC: json.dumps({"gpu_data": AMD_GPUS}, indent=4)}, AMD_FIGURES),
    "amd-smi 6": ("rocm", {METRIC: "WARNING: a group is missing\n" + json.dumps(AMD_GPUS, indent=4)}, AMD_FIGURES),
    "amd-smi 6.0": ("rocm", {METRIC: json.dumps(AMD_6_0)}, [("0", 12, 35, 90, None)]),
    "rocm-smi": ("rocm", ROCM_SMI, ROCM_SMI_FIGURES),
    "amd-smi knows nothing": ("rocm", {METRIC: json.dumps(AMD_GPUS[1:]), **ROCM_SMI}, ROCM_SMI_FIGURES),
    "xpu-smi 1": ("xpu", XPU_1, XPU_1_FIGURES),
    "xpu-smi 1.3": (
        "xpu",
        {**XPU_1, DUMP: XPU_1[DUMP].replace("GPU Utilization (%)", "Average % utilization of all GPU Engines")},
        XPU_1_FIGURES,
    ),
    "xpu-smi 2": ("xpu", XPU_2, [("0", 9100, 84, 150, (501,))]),
}


def read(kind, machine):
    return VENDORS[kind].read_usage(lambda *command: machine.get(" ".join(command), ""))


def figures(found):
    return [(it.device.index, it.device.memory_used, it.utilization, it.power, it.holders) for it in found]


@pytest.mark.parametrize("name", MACHINES)
def test_each_devices_figures_and_holders(name):
    kind, machine, expected = MACHINES[name]
    assert figures(read(kind, machine)) == expected


@pytest.mark.parametrize("name", ["cuda", "gaudi", "ascend", "amd-smi 7", "rocm-smi"])
def test_devices_are_those_that_the_probe_finds(name):
    kind, machine, _ = MACHINES[name]
    probed = VENDORS[kind].parse(next(iter(machine.values()))).devices
    assert tuple(usage.device for usage in read(kind, machine)) == probed


def test_devices_have_what_it_takes_to_select_among_them():
    gpus = [usage.device for usage in read("cuda", CUDA)]
    assert VENDORS["cuda"].select_devices(gpus, {"CUDA_VISIBLE_DEVICES": "GPU-bb"}).indices == ("1",)
    with_tiles = [usage.device for usage in read("xpu", XPU_1)]
    assert VENDORS["xpu"].select_devices(with_tiles, {"ZE_AFFINITY_MASK": "1"}).indices is None


@pytest.mark.parametrize(
    ("kind", "machine", "holders"),
    [
        ("cuda", {**CUDA, APPS: "gpu_uuid, pid\n"}, ()),
        ("cuda", {**CUDA, APPS: "Failed to initialize NVML: Unknown Error"}, None),
        ("gaudi", {"hl-smi": GAUDI["hl-smi"].partition("| Compute")[0]}, None),
        ("ascend", {"npu-smi info": NPU_CHIPS}, None),
        ("xpu", {**XPU_1, "xpu-smi ps -j": '{"error": "not permitted"}'}, None),
        ("xpu", {**XPU_2, "xpu-smi": XPU_2["xpu-smi"].partition("| Processes")[0]}, None),
    ],
)
def test_no_holders_differs_from_no_answer(kind, machine, holders):
    assert {usage.holders for usage in read(kind, machine)} == {holders}


@pytest.mark.parametrize("kind", VENDORS)
@pytest.mark.parametrize(
    "text",
    [
        "",
        " ",
        "Failed to initialize NVML: Driver/library version mismatch",
        "\0\xff|,\r{[" * 500,
        "index, memory.used, GPU Power (W)\nx, y\rz, w\n, ,\n",
        '{"gpu_data": [{"gpu": 0, "usage": [1], "power": 3, "mem_usage": null}, 7], "card0": [], "card1": {}}',
    ],
    ids=["no tool", "silence", "error", "noise", "odd csv", "odd json"],
)
def test_what_cannot_be_read_gives_nothing(kind, text):
    assert VENDORS[kind].read_usage(lambda *command: text) == []


@pytest.mark.parametrize("name", MACHINES)
def test_output_that_is_cut_off_gives_no_wrong_figure(name):
    kind, machine, expected = MACHINES[name]
    whole = {row[0]: row for row in expected}
    for command, text in machine.items():
        for length in range(len(text)):
            for row in figures(read(kind, {**machine, command: text[:length]})):
                assert all(got in (None, right) for got, right in zip(row[:4], whole[row[0]])), text[:length]
