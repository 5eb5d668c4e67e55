"""Large suites that other people wrote, under the guard with `--resume-tests` and without.

Each must give every test the same outcome. The two run side by side, since a virtual machine's speed changes by a tenth
from one minute to the next. Name suites or set-ups to run only those.
"""

import itertools
import os
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from measuring import CI_MATRIX, figure, finish, require, run

SUITES = {
    "networkx": ["networkx.classes", "networkx.generators", "networkx.readwrite", "networkx.algorithms.shortest_paths"],
    "numpy": ["numpy.lib", "numpy.ma", "numpy.polynomial", "numpy.random", "-m", "not slow"],
    "sympy": ["sympy.core", "-k", "not 21034", "-m", "not slow and not tooslow"],
}
COVERED = {"networkx": "networkx/readwrite", "numpy": "numpy/polynomial", "sympy": "sympy/logic"}
SET_UPS = {
    "alone": [],
    "xdist-cov": ["-p", "xdist", "-n", "2", "-p", "pytest_cov", "--cov={}", "--cov-report="],
    # Not under xdist, where rerunfailures adds some 40 ms to each test, which would hide the plug-in's cost.
    "timeout-reruns": ["-p", "pytest_timeout", "--timeout=600", "-p", "pytest_rerunfailures", "--reruns=1"],
}


def outcomes(junit):
    cases = ElementTree.parse(junit).iter("testcase")
    return sorted((case.get("classname"), case.get("name"), [each.tag for each in case]) for case in cases)


def run_suite(suite, set_up, flags):
    covered = Path(sysconfig.get_path("purelib"), COVERED[suite])
    options = [word.format(covered) for word in SET_UPS[set_up]]
    pytest = [sys.executable, "-m", "pytest", "-q", "--junitxml=junit.xml", *options, "--pyargs", *SUITES[suite]]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        ran = run(*CI_MATRIX, "guard", *flags, "--", *pytest, f"--basetemp={folder}/temp", cwd=folder, env=env)
        return ran, outcomes(Path(folder, "junit.xml"))


def measure(suite, set_up):
    with ThreadPoolExecutor(2) as pool:
        (plain, expected), (resumed, got) = pool.map(partial(run_suite, suite, set_up), ([], ["--resume-tests"]))
    differing = sum(a != b for a, b in itertools.zip_longest(expected, got))
    figure(f"{suite}, {set_up}: tests with another outcome", differing, 0, f"of {len(expected):,}")
    detail = (
        f"{plain.seconds:.1f} s to {resumed.seconds:.1f} s; CPU, with the guard's: {resumed.cpu / plain.cpu - 1:+.1%}"
    )
    figure(f"{suite}, {set_up}: time added, %", 100 * (resumed.seconds / plain.seconds - 1), 2, detail)


def chosen(names):
    return [name for name in names if name in sys.argv] or names


for suite in chosen(SUITES):
    require(suite, "benchmarks")
    for set_up in chosen(SET_UPS):
        measure(suite, set_up)
finish()
