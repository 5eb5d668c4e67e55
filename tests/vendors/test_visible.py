"""CUDA_VISIBLE_DEVICES and its like, where the tool's list of devices is partial or mixed."""

import pytest

from ci_matrix.vendors.cuda.libcuda import VARIABLE, select_devices
from ci_matrix.vendors.model import Device
from ci_matrix.vendors.registry import VENDORS

A, B = Device("0", "A", uuid="GPU-aa"), Device("1", "B", uuid="GPU-bb")


@pytest.mark.parametrize(
    ("devices", "text", "count", "indices"),
    [
        ([], "0", None, None),
        ([A, Device("1", "B")], "GPU-bb", None, None),
        ([A, Device("1")], "1", 1, ("1",)),
        ([A, B], "GPU-bb", 1, ("1",)),
        ([A, B], "1", 1, None),
        ([A, B], "", 0, ()),
        ([A, Device("1", "A")], "0,GPU-bb", 1, ("0",)),
    ],
)
def test_only_what_is_certain_is_said(devices, text, count, indices):
    selection = select_devices(devices, {VARIABLE: text})
    assert (selection.count, selection.indices) == (count, indices)


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("ascend", "", None),
        ("ascend", "1", (1, ("5",))),
        ("ascend", "1,2", (2, None)),
        ("gaudi", "all", None),
        ("gaudi", "0,1", (2, None)),
    ],
)
def test_other_vendors_number_devices_apart_from_their_tools(kind, text, expected):
    (variable,) = VENDORS[kind].rules.process_visibility
    selection = VENDORS[kind].select_devices([Device("4"), Device("5")], {variable: text})
    assert (selection and (selection.count, selection.indices)) == expected
