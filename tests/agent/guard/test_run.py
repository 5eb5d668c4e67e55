"""What a step pays for as it starts. Whole runs are in test_reports.py and test_real_programs.py."""

import subprocess
import sys

from tests.support.programs import environment

LISTS_MODULES = "import sys, ci_matrix.agent.guard.run; print(*sys.modules)"


def test_a_step_starts_without_the_code_that_samples_it_or_reports_its_hang():
    loaded = subprocess.check_output([sys.executable, "-c", LISTS_MODULES], env=environment(), text=True).split()
    lazy = ("sampler", "stacks", "device_work", "wheels", "container_watch", "hang", "evidence", "report")
    assert [name for name in lazy if f"ci_matrix.agent.guard.{name}" in loaded] == []
