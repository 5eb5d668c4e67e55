"""A made-up fleet of any size: five runners to a workflow, as 1,000 to 200."""

import measuring  # noqa: F401

from tests.support.cli import write_files
from tests.support.machines import GAUDI_IMAGE
from tests.support.projects import runner

_STEPS = "".join(
    f"      - name: Part {number}\n        env:\n          PART: '{number}'\n"
    f"        run: |\n          cd tests\n          pytest part{number}\n"
    for number in range(6)
)
_HEAD = """\
name: nightly-{n}
on:
  schedule:
    - cron: '{minute} 1 * * *'
  workflow_dispatch:
permissions:
  contents: read
jobs:
"""
_JOB = """\
  tests:
    runs-on: [self-hosted, pool-{pool}]
    timeout-minutes: 300
{what}    steps:
      - uses: actions/checkout@v4
"""
_TARGETS = (
    "    accelerator:\n      stall-timeout: 15m\n      targets:\n        - image: stable\n        - image: next\n"
)


def write_fleet(folder, runners, hand_written=False):
    """Pools of 50, each of two releases, so that one target of every workflow is routed."""
    files = {
        "ci-matrix.yaml": f"images:\n  stable: {GAUDI_IMAGE.format('1.18.0')}\n  next: {GAUDI_IMAGE.format('1.20.0')}\n"
    }
    for n in range(runners):
        version = "1.19.1" if n % 2 else "1.18.0"
        files[f"runners/runner-{n}.yaml"] = runner(version, f"self-hosted, gaudi2, pool-{n // 50}, gaudi-{version}")
    what = f"    container: {GAUDI_IMAGE.format('1.20.0')}\n" if hand_written else _TARGETS
    for n in range(runners // 5):
        text = _HEAD.format(n=n, minute=n % 60) + _JOB.format(pool=n // 10, what=what) + _STEPS
        files[f"{'.github/' * hand_written}workflows/nightly-{n}.yml"] = text
    return write_files(folder, files)
