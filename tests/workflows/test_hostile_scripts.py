"""A script that a shell would refuse, or that would never end, must not stop the reading of its job."""

import itertools
import random
import time

import pytest

from ci_matrix.workflows.scripts.environments import lasting_installs
from ci_matrix.workflows.scripts.reader import ScriptReader

WORDS = (
    'f() { } g() ( ) f g while do done $# $1 "$@" shift 2 return exit if then else fi case in esac ;; ; && || | \n \n'
    " \n eval retry pip uv run -r -e . -Ur function cd bash x.sh source docker build [[ ]] echo > <<E E"
)


def test_the_step_after_any_script_is_still_read():
    chance = random.Random(1)
    for _ in range(1500):
        script, file = (" ".join(chance.choices(WORDS.split(" "), k=chance.randint(1, 40))) for _ in range(2))
        reader = ScriptReader(lambda _, text=file: text)
        reader.read(script, {})
        reader.read("pip install torch==2.8.0", {})
        assert reader.installs[-1].version == "2.8.0", (script, file)


@pytest.mark.parametrize(
    "script",
    [
        "( " * 5000 + "a" + " )" * 5000,
        "echo " + "$(a " * 5000 + ")" * 5000,
        "echo " + "${A:-" * 5000 + "}" * 5000,
        "a | " * 50_000,
        ")" * 50_000,
        "f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(40)) + "f40",
        "A='eval $A'; eval $A",
    ],
    ids=range(7),
)
def test_a_script_too_deep_or_too_long_to_follow_gives_doubt(script):
    reader = ScriptReader({}.get)
    reader.read(f"pip install torch==2.11.0\n{script}", {})
    reader.read("pip install jax[cuda13]", {})
    assert {bool(install.doubt) for install in lasting_installs(reader.installs, None)} == {True}


def test_a_long_chain_is_not_a_deep_one():
    reader = ScriptReader({}.get)
    reader.read("a && " * 5000 + "pip install torch==2.11.0", {})
    assert [install.doubt for install in lasting_installs(reader.installs, None)] == [None]


def test_a_slow_machine_gives_the_same_verdict(monkeypatch):
    for clock in ("thread_time", "process_time", "monotonic"):
        monkeypatch.setattr(time, clock, itertools.count(step=60).__next__)
    reader = ScriptReader({}.get)
    reader.read("pip install torch==2.11.0  # on a slow machine", {})
    assert [install.doubt for install in lasting_installs(reader.installs, None)] == [None]
