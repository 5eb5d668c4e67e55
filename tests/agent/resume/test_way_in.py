"""How the plug-in's folder goes on an unset PYTHONPATH, so that the step's scripts do as they would."""

import pytest

from ci_matrix.agent.guard.resume.way_in import SITE_FOLDER, plugin_variables

STAYS_OUT, AS_NOTHING, AS_EMPTY_ENTRY = None, SITE_FOLDER, f"{SITE_FOLDER}/."
DEFAULT, OPTIONAL = "export PYTHONPATH=${PYTHONPATH:-src}", "PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}"


@pytest.mark.parametrize(
    ("script", "files", "expected"),
    [
        ("pytest", {}, AS_EMPTY_ENTRY),
        ('PYTHONPATH="src:${PYTHONPATH:-}" pytest', {}, AS_EMPTY_ENTRY),
        (f"PYTHONPATH=$PYTHONPATH:a\n{OPTIONAL}", {}, AS_EMPTY_ENTRY),
        (f"# {DEFAULT}\n{OPTIONAL}\nPYTHONPATH=$PYTHONPATH:a", {}, AS_NOTHING),
        ("./runtests", {"runtests": f"#!/bin/bash\n{DEFAULT}"}, STAYS_OUT),
        ("cd ci && bash run", {"ci/run": DEFAULT}, STAYS_OUT),
        ('. "$ROOT/ci/a.sh"', {"ci/a.sh": '. "$(dirname "$0")/b.sh"; . ci/a.sh', "ci/b.sh": DEFAULT}, STAYS_OUT),
        ("make -f ci.mk", {"ci.mk": "export PYTHONPATH ?= src"}, STAYS_OUT),
        ("make -sC sub test", {"Makefile": "", "sub/Makefile": "export PYTHONPATH ?= src"}, STAYS_OUT),
        ("make", {"Makefile": "export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))"}, AS_NOTHING),
        ("python3 run.py", {"run.py": "os.environ.setdefault('PYTHONPATH', 'src')"}, STAYS_OUT),
        ("pytest test_it.py", {"test_it.py": "os.environ.setdefault('PYTHONPATH', 'src')"}, AS_EMPTY_ENTRY),
        ("cat notes; pytest " + "x" * 5000, {"notes": DEFAULT, "Makefile": DEFAULT}, AS_EMPTY_ENTRY),
    ],
)
def test_the_first_use_in_the_steps_scripts_decides(tmp_path, monkeypatch, script, files, expected):
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    variables = plugin_variables(["bash", "-c", script], {}, tmp_path)
    assert (variables and variables["PYTHONPATH"]) == expected


def test_a_pythonpath_that_is_set_leaves_no_doubt(tmp_path):
    assert plugin_variables(["sh", "-c", DEFAULT], {"PYTHONPATH": "a"}, tmp_path)["PYTHONPATH"] == f"{SITE_FOLDER}:a"
