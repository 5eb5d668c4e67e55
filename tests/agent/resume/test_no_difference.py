"""A healthy suite, and every other Python of its step, does the same with the plug-in as without."""

import json
import re
import shlex
import shutil
import signal
import sys

import pytest

from tests.support.programs import CHECKOUT, guard_command
from tests.support.pytests import CRASH, PYTEST, run, run_pytest, write_suite

pytestmark = pytest.mark.slow

PYTHON, TEST = shlex.quote(sys.executable), shlex.join(PYTEST)
PATIENT = ("--stall-timeout", "60s")
LOOK = """
    import importlib.metadata, json, random
    OF_ONE_STEP = ("CI_MATRIX_HEARTBEAT", "CI_MATRIX_ENGINE_SHIM")
    def test_look():
        status = [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
        variables = {k: v for k, v in os.environ.items() if k not in OF_ONE_STEP}
        packages = sorted(each.metadata["Name"] for each in importlib.metadata.distributions())
        site = getattr(sys.modules.get("sitecustomize"), "__file__", None)
        finders = [type(finder).__name__ for finder in sys.meta_path]
        json.dump([sys.path, variables, status, packages, site, finders], open("seen", "w"))
"""


def both_ways(folder, script, env=None):
    """Runs a script under the guard, without the plug-in and with it."""
    for resumes in (False, True):
        done = run(folder, ["bash", "-ec", script], *PATIENT, resumes=resumes, env=env)
        seen = json.loads((folder / "seen").read_text()) if (folder / "seen").exists() else None
        yield done.code, re.sub(r"in [\d.]+s", "", done.out).replace("=", ""), seen, done.err


@pytest.mark.parametrize(
    ("start", "own"),
    [
        ("", None),
        ("", ""),
        ("", "lib:"),
        ("PYTHONPATH=$PYTHONPATH:lib", None),
        ("PYTHONPATH=other:$PYTHONPATH", None),
        ("PYTHONPATH=other:$PYTHONPATH", "lib"),
        ("PYTHONPATH=other${PYTHONPATH:+:$PYTHONPATH}", None),
        (". ./env.sh;", None),
    ],
)
def test_pytest_sees_the_same_path_variables_signals_and_packages(tmp_path, start, own):
    write_suite(tmp_path, before=LOOK)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sitecustomize.py").write_text("print('the own sitecustomize')")
    (tmp_path / "env.sh").write_text('# PYTHONPATH=$PYTHONPATH:x\nexport PYTHONPATH="other${PYTHONPATH:+:$PYTHONPATH}"')
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pytest").write_text("import sys, pytest; sys.exit(pytest.main())")  # with no folder of its own
    without, with_it = both_ways(tmp_path, f"{start} {PYTHON} bin/pytest", {} if own is None else {"PYTHONPATH": own})
    assert with_it == without and without[0] == 0 and without[2]


def test_other_pythons_see_the_same_path_and_packages(tmp_path):
    show = f"{PYTHON} -c 'import sys; print(sys.path, sys.modules.get(\"sitecustomize\"))'"
    without, with_it = both_ways(tmp_path, f"export PYTHONPATH=a:$PYTHONPATH:b; {show}; {PYTHON} -m pip freeze")
    assert with_it == without and "pytest" in without[1]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (f"PYTHONPATH=. {TEST} -q", "ran without the plug-in"),
        (f"PYTHONPATH=. {TEST} > /dev/null", "ran without the plug-in"),
        (f"export PYTHONPATH=${{PYTHONPATH:-lib}}; {TEST}", "acts on whether PYTHONPATH is set"),
        (f'if [ -z "$PYTHONPATH" ]; then export PYTHONPATH=lib; fi; {TEST}', "acts on whether PYTHONPATH is set"),
    ],
)
def test_where_the_plug_in_cannot_get_in_pytest_runs_as_it_would_and_the_step_says_so(tmp_path, script, reason):
    write_suite(tmp_path, "time.sleep(2)", before=LOOK.replace("not in OF_ONE_STEP", '== "PYTHONPATH"'))
    without, with_it = both_ways(tmp_path, script, {"PYTHONDONTWRITEBYTECODE": "1"})
    assert with_it[:3] == without[:3] and without[0] == 0
    assert reason in with_it[3] and "PYTHONPATH" in with_it[3].partition("Fix: ")[2]


def test_a_guard_within_a_guard_resumes_its_own_tests(tmp_path):
    write_suite(tmp_path, CRASH, "pass")
    done = run(tmp_path, guard_command(PYTEST, "--resume-tests"), *PATIENT, env={"PYTHONPATH": str(CHECKOUT)})
    assert done.outcomes == ["failure", "passed"] and "could not be resumed" not in done.err


def test_a_projects_modules_may_have_the_names_of_those_that_the_plug_in_uses(tmp_path):
    for name in ("ctypes", "resource"):
        (tmp_path / f"{name}.py").write_text("OWN = True")
    (tmp_path / "test_it.py").write_text("import ctypes, resource\ndef test_it(): assert ctypes.OWN and resource.OWN")
    done = run_pytest(tmp_path, flags=PATIENT)
    assert done.code == 0 and "could not be forked" in done.err


def test_a_pytest_that_a_test_runs_is_left_alone(tmp_path):
    (tmp_path / "inner.py").write_text("import os, time\ndef test_it(): time.sleep(1); os._exit(7)")
    (tmp_path / "fine.py").write_text("import os\ndef test_it(): assert os.getpid() == int(os.environ['PID'])")
    as_a_child = "assert subprocess.run([sys.executable, '-m', 'pytest', 'inner.py']).returncode == 7"
    in_process = "os.environ['PID'] = str(os.getpid()); assert pytest.main(['-q', 'fine.py']) == 0"
    write_suite(tmp_path, as_a_child, in_process, "time.sleep(1)")
    done = run_pytest(tmp_path, "-sq", flags=PATIENT)
    assert (done.code, done.err) == (0, "")


@pytest.mark.parametrize("send", ["os.kill(int(open('pid').read()), {})", "os.killpg(0, {})"], ids=["pid", "group"])
def test_a_signal_arrives_once(tmp_path, send):
    count = "got = []; signal.signal(signal.SIGUSR1, lambda *_: got.append(1))"
    write_suite(tmp_path, f"{count}; {send.format('signal.SIGUSR1')}; time.sleep(1); assert got == [1]")
    done = run(tmp_path, ["setsid", "-w", "sh", "-c", f"echo $$ > pid; exec {TEST}"], *PATIENT)
    assert (done.code, done.outcomes) == (0, ["passed"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGUSR2])
def test_a_signal_that_ends_pytest_ends_it_and_nothing_is_resumed(tmp_path, number):
    write_suite(tmp_path, f"os.kill(int(open('pid').read()), {int(number)}); time.sleep(1); open('lived', 'w')", "pass")
    script = f"sh -c {shlex.quote(f'echo $$ > pid; exec {TEST}')}; echo code $?; sleep 2"
    done = run(tmp_path, ["sh", "-c", script], *PATIENT)
    assert f"code {128 + number}" in done.out and done.ran == ["test_0"] and not (tmp_path / "lived").exists()


def test_a_program_keeps_its_random_seed(tmp_path):
    write_suite(tmp_path, "import random; print(random.random())")
    without, with_it = both_ways(
        tmp_path, f"{PYTHON} -c 'import random, pytest; random.seed(1); pytest.main([\"-s\"])'"
    )
    assert with_it == without and "0.134" in without[1]


def test_tests_may_replace_what_the_plug_in_uses_and_record_anything(tmp_path):
    before = """
        import builtins, json
        @pytest.fixture(scope="module", autouse=True)
        def mocks():
            with pytest.MonkeyPatch.context() as patch:
                for module, name in [(time, "monotonic"), (os, "getpid"), (os, "write"), (json, "dumps")]:
                    patch.setattr(module, name, None)
                yield
        def test_odd(record_property):
            record_property("odd", {(1, 2): object(), "text": "\\ud800\\n\\t"})
    """
    write_suite(tmp_path, "os._exit(3)", "pass", before=before)
    assert run_pytest(tmp_path, "-o", "junit_family=xunit1", flags=PATIENT).outcomes == ["failure", "passed", "passed"]


def test_a_journal_that_cannot_be_written_costs_no_healthy_test_and_runs_none_twice(tmp_path):
    fill = "import resource as r; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); r.setrlimit(r.RLIMIT_FSIZE, (900, -1))"
    write_suite(tmp_path, fill, "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (-1, -1))", "pass", CRASH, "pass")
    done = run_pytest(tmp_path, flags=PATIENT)
    assert done.code == -signal.SIGSEGV and len(done.ran) == len(set(done.ran)) == 4 and "test_it.py ..." in done.out


def test_a_pytest_that_outlives_its_step_still_ends(tmp_path):
    write_suite(tmp_path, f"open('waiting', 'w'); time.sleep(2); {CRASH}", "pass")
    script = f"({TEST}; echo $? > code) > log 2>&1 & until [ -e waiting ]; do sleep 0.1; done"
    assert run(tmp_path, ["sh", "-c", script], *PATIENT).code == 0
    run(tmp_path, [shutil.which("sh"), "-c", "until [ -s code ]; do sleep 0.1; done"], "--timeout", "30s", *PATIENT)
    assert (tmp_path / "code").read_text() == "1\n"
