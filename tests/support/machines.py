"""Stand-ins for the vendors' tools: output in their formats, and scripts that print it. Runs on Python 3.8."""

import json
import os
import shlex

GAUDI_IMAGE = "vault.habana.ai/gaudi-docker/{}/ubuntu22.04/habanalabs/pytorch-installer-2.6.0:latest"


def hl_table(driver, devices=8, used=768, tool="1.21.0"):
    rows = "".join(
        f"| {index:>3}  HL-225              N/A  | 0000:{0x10 + index:x}:00.0     N/A |                   0  |\n"
        f"| N/A   27C   N/A    90W / 600W | {used:>6}MiB / 98304MiB |     0%           N/A |\n"
        for index in range(devices)
    )
    return (
        f"| HL-SMI Version:       hl-{tool}-fw-59.0.0.0 |\n"
        f"| Nic Driver Version:   1.11.1-0000000 |\n"
        f"| Driver Version:       {driver}-abc1234 |\n{rows}"
    )


def hl_list(driver, firmwares):
    blocks = "".join(
        f"[{index}] AIP (accel{index}) 0000:{0x10 + index:x}:00.0\n"
        "        Product Name                    : HL-225\n"
        "        Module status                   : Operational\n"
        f"        Firmware [SPI] Version          : Preboot version hl-gaudi2-{firmware}-fw-50.0.0-sec-9 (Jan 1)\n"
        for index, firmware in enumerate(firmwares)
    )
    return f"Driver Version   : {driver}-abc1234\nAttached AIPs    : {len(firmwares)}\n\n{blocks}"


def nvidia_csv(driver, models=("NVIDIA H100 80GB HBM3",) * 8, used=0, action="None"):
    header = "index, name, driver_version, vbios_version, memory.used [MiB], memory.total [MiB], gpu_recovery_action\n"
    rows = (
        f"{i}, {model}, {driver}, 96.00.11.00.0A, {used} MiB, 81559 MiB, {action}\n" for i, model in enumerate(models)
    )
    return header + "".join(rows)


def nvidia_table(driver, model="NVIDIA H100 80GB HBM3", devices=2):
    rows = "".join(
        f"| {index:>3}  {model:<30} On  |   00000000:{0x10 + index:X}:00.0 Off |                    0 |\n"
        "| N/A   31C    P0             70W /  700W |       1MiB /  81559MiB |      0%      Default |\n"
        for index in range(devices)
    )
    return f"| NVIDIA-SMI {driver}      Driver Version: {driver}      CUDA Version: 12.4     |\n{rows}"


def amd_static(module, devices=2):
    gpu = {
        "asic": {"market_name": "AMD Instinct MI300X"},
        "driver": {"version": module},
        "ifwi": {"part_number": "113-A1"},
    }
    return json.dumps([{"gpu": index, **gpu} for index in range(devices)], indent=2)


def amd_table(module, devices=2):
    rows = "".join(
        f"| 0000:{0x10 + index:x}:00.0    AMD Instinct MI300X | 0 %      41 C    0           140/750 W |\n"
        f"| {index:>3} {devices - 1 - index:>7}       1        SPX/NPS1 | 0 %        N/A           290/196592 MB |\n"
        for index in range(devices)
    )
    return f"| AMD-SMI   27.0.0+abc |\n| amdgpu Version:    {module} |\n| VBIOS Version:     00123456 |\n{rows}"


def npu_table(driver, healths=("OK",) * 4, name="910B3", chips_per_card=1, first_card=0):
    rows = ""
    for number, health in enumerate(healths):
        card, chip = divmod(number, chips_per_card)
        rows += (
            f"| {first_card + card:<5} {name:<19} | {health:<13} | -           40                0    / 0          |\n"
            f"| {chip:<5} {number if chips_per_card > 1 else '':<19} | 0000:C1:00.0  | 0    0 / 0   3400 / 65536 |\n"
        )
    process = f"| {first_card}       0                 | 4242          | python            | 120              |\n"
    return f"| npu-smi 23.0.1                   Version: {driver}      |\n{rows}{process * 2}"


def script(default, code=0, **by_first_argument):
    """A tool that prints `default`, or what is given for its first argument without its dashes."""
    cases = "".join(f"*{word}) printf %s {shlex.quote(text)} ;;\n" for word, text in by_first_argument.items())
    return f'#!/bin/sh\ncase "$1" in\n{cases}*) printf %s {shlex.quote(default)} ;;\nesac\nexit {code}\n'


def gaudi(driver, firmware=None, devices=8, used=768):
    listing = hl_list(driver, [firmware or driver] * devices)
    return {"hl-smi": script(hl_table(driver, devices, used), L=listing)}


def install_tools(folder, tools):
    folder.mkdir(exist_ok=True)
    for name, text in (tools or {}).items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def path_with(folder, tools):
    return f"{install_tools(folder / 'tools', tools)}:{os.environ['PATH']}"
