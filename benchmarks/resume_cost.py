"""Large suites that other people wrote, under the guard with `--resume-tests` and without.

Each must give every test the same outcome. The two take turns, and the best time of each counts. Name suites or set-ups
to run only those.
"""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from measuring import CI_MATRIX, figure, finish, require, run

ROUNDS = 2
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


def measure(suite, set_up, folder):
    covered = Path(sysconfig.get_path("purelib"), COVERED[suite])
    options = [word.format(covered) for word in SET_UPS[set_up]]
    pytest = [sys.executable, "-m", "pytest", "-q", "--junitxml=junit.xml", *options, "--pyargs", *SUITES[suite]]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONHASHSEED": "0"}
    seconds, results = {False: [], True: []}, {}
    for turn in range(2 * ROUNDS):
        resumes = turn % 4 in (1, 2)
        flags = ["--resume-tests"] if resumes else []
        seconds[resumes].append(run(*CI_MATRIX, "guard", *flags, "--", *pytest, cwd=folder, env=env).seconds)
        results[resumes] = outcomes(folder / "junit.xml")
        (folder / "junit.xml").unlink()
    differing = sum(a != b for a, b in zip(*results.values(), strict=False)) + len(results[True]) - len(results[False])
    figure(f"{suite}, {set_up}: tests with another outcome", abs(differing), 0, f"of {len(results[False]):,}")
    times = "; ".join(", ".join(f"{each:.1f}" for each in seconds[resumes]) for resumes in (False, True))
    added = 100 * (min(seconds[True]) / min(seconds[False]) - 1)
    figure(f"{suite}, {set_up}: time added, %", added, 2, f"seconds without; with: {times}")


def chosen(names):
    return [name for name in names if name in sys.argv] or names


for suite in chosen(SUITES):
    require(suite, "benchmarks")
    for set_up in chosen(SET_UPS):
        with tempfile.TemporaryDirectory() as folder:
            measure(suite, set_up, Path(folder))
finish()
