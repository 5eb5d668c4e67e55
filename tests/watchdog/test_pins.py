"""What the watchdog's action installs, as pip resolves it for each Python that the manual promises."""

import json
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.tools import CHECKOUT, run

pytestmark = pytest.mark.system

PINS = (CHECKOUT / "watchdog/requirements.txt").read_text().splitlines()[1:]


def needed_on(python, requirements, extras=()):
    """pip judges markers by the Python that runs it, whatever `--python-version` says, so they are judged here."""
    facts = {"python_version": python, "python_full_version": f"{python}.0"}
    return [
        each
        for each in map(Requirement, requirements)
        if not each.marker or any(each.marker.evaluate(facts | {"extra": extra}) for extra in ("", *extras))
    ]


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_each_pin_has_a_wheel_and_all_that_it_needs_is_pinned(python, tmp_path):
    pins = [f"{pin.name}{pin.specifier}" for pin in needed_on(python, PINS)]
    as_the_action = ("--no-deps", "--only-binary", ":all:")
    only_resolve = ("--dry-run", "--python-version", python, "--target", tmp_path, "--quiet", "--report", "-")
    report = json.loads(run(sys.executable, "-m", "pip", "install", *as_the_action, *only_resolve, *pins))
    wheels = {canonicalize_name(each["metadata"]["name"]): each["metadata"] for each in report["install"]}
    assert len(wheels) == len(pins)

    def dependencies(name, extras=()):
        return needed_on(python, wheels[canonicalize_name(name)].get("requires_dist", ()), extras)

    direct = [needed for name in wheels for needed in dependencies(name)]
    of_extras = [more for needed in direct if needed.extras for more in dependencies(needed.name, needed.extras)]
    for needed in direct + of_extras:
        assert wheels[canonicalize_name(needed.name)]["version"] in needed.specifier, needed
