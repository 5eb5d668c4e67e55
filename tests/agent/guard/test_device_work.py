"""Which readings show that a device works, and which devices are the step's."""

import pytest

from ci_matrix.agent.guard.device_work import devices_of_step, has_moved
from ci_matrix.vendors.model import Device, Usage


def usage(memory=18000, utilization=100, power=100, index="0", holders=None):
    return Usage(Device(index, "H100", memory_used=memory), utilization, power, holders)


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        (usage(), usage(), False),
        (usage(), usage(memory=18010, utilization=97, power=112), False),
        (usage(power=690), usage(power=665), False),
        (usage(utilization=0, power=22), usage(utilization=0, power=70), False),
        (usage(None, None, None), usage(), False),
        (usage(), usage(memory=17900), True),
        (usage(), usage(utilization=85), True),
        (usage(), usage(power=125), True),
        (usage(utilization=None), usage(utilization=None, power=300), True),
    ],
)
def test_readings_move_only_beyond_the_wobble_of_a_kernel_that_waits(before, now, expected):
    assert has_moved(before, now) == has_moved(now, before) == expected


@pytest.mark.parametrize(
    ("visible", "holders", "expected"),
    [
        ([None], None, "01"),
        (["1"], None, "1"),
        (["0", "1"], None, "01"),
        ([""], None, ""),
        (["MIG-1234"], None, "01"),  # which of them it is cannot be told
        ([None], (), "01"),
        ([None], (7,), "1"),
        ([None], (7, 8), "01"),
    ],
)
def test_a_device_is_the_steps_unless_it_is_hidden_or_only_neighbours_hold_it(visible, holders, expected):
    environments = [{} if text is None else {"CUDA_VISIBLE_DEVICES": text} for text in visible]
    usages = [usage(holders=holders), usage(index="1")]
    assert devices_of_step("cuda", usages, environments, neighbours={7}) == set(expected)
