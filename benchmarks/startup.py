"""What preflight adds to the vendor's tool, and `check-firmware` beside the start-up of Python with PyYAML."""

import sys
import tempfile
from pathlib import Path

from measuring import CHECKOUT, CI_MATRIX, best, figure, finish

from tests.support.action import Job
from tests.support.machines import GAUDI_IMAGE, gaudi

floor = best(20, sys.executable, "-c", "import yaml")
check = best(20, *CI_MATRIX, "check-firmware", "runner-x", cwd=CHECKOUT)
assert check.code == 1
figure(
    "check-firmware from a file, times `import yaml`",
    check.seconds / floor.seconds,
    10,
    f"{check.seconds:.3f} s, {floor.seconds:.3f} s",
)

with tempfile.TemporaryDirectory() as folder:
    env = {**Job(Path(folder), gaudi("1.19.1")).env, "CI_MATRIX_INPUT_IMAGE": GAUDI_IMAGE.format("1.20.0")}
    tool = best(5, "sh", "-c", "hl-smi; hl-smi -L", env=env)
    step = best(5, "sh", CHECKOUT / "ci_matrix/agent/setup.sh", env=env)
    assert step.code == 0 and "verdict=ok" in Path(env["GITHUB_OUTPUT"]).read_text()
figure("the action's whole preflight step beyond the tool, seconds", step.seconds - tool.seconds, 1)
finish()
