"""The variables with which a job hides every device from its programs."""

import pytest

from ci_matrix.vendors.registry import VENDORS

# For a vendor's variable: values that hide every device, and values that do not.
VALUES = [
    (
        "cuda",
        "CUDA_VISIBLE_DEVICES",
        ["", " ", "-1", "-1,0", ",0", "none", "NoDevFiles"],
        ["0", " 1 ", "0,-1", "+1", "GPU-aa", "MIG-aa", "all", "ALL"],
    ),
    ("cuda", "NVIDIA_VISIBLE_DEVICES", ["none", " None\n"], ["void", "all", "0", ""]),
    ("rocm", "ROCR_VISIBLE_DEVICES", ["", "-1"], ["0", "GPU-aa"]),
    ("rocm", "HIP_VISIBLE_DEVICES", ["", "-1"], ["0", "0,-1"]),
    ("rocm", "CUDA_VISIBLE_DEVICES", ["", "-1"], ["1"]),
    ("gaudi", "HABANA_VISIBLE_DEVICES", ["none"], ["all", "void", "", "0"]),
    ("ascend", "ASCEND_RT_VISIBLE_DEVICES", [""], ["0", "0,1"]),
    (
        "xpu",
        "ONEAPI_DEVICE_SELECTOR",
        ["*:cpu", "opencl:CPU", "opencl:cpu;native_cpu:cpu", "*:cpu;!cuda:*", "!*:gpu", "!*:*", "opencl:*;!*:gpu"],
        ["", "level_zero:gpu", "opencl:cpu,gpu", "opencl:cpu;level_zero:0", "!*:cpu", "!opencl:gpu", "*:*"],
    ),
    ("xpu", "ZE_AFFINITY_MASK", [], ["", "0"]),
    ("gaudi", "CUDA_VISIBLE_DEVICES", [], ["", "-1"]),
]


@pytest.mark.parametrize(("kind", "variable", "hiding", "showing"), VALUES)
def test_only_some_values_hide_every_device(kind, variable, hiding, showing):
    named = {text: VENDORS[kind].rules.hiding_variable({variable: text}) for text in hiding + showing}
    assert named == {**dict.fromkeys(hiding, variable), **dict.fromkeys(showing)}


@pytest.mark.parametrize("kind", VENDORS)
def test_an_unset_variable_hides_nothing(kind):
    assert VENDORS[kind].rules.hiding_variable({}) is None


def test_the_variable_that_hides_is_named_among_others():
    environ = {"ROCR_VISIBLE_DEVICES": "0,1", "HIP_VISIBLE_DEVICES": "-1"}
    assert VENDORS["rocm"].rules.hiding_variable(environ) == "HIP_VISIBLE_DEVICES"
