"""What a job changes by ways that audit cannot follow gives doubt, and what it can follow gives a verdict."""

import pytest

from tests.workflows.test_wheels import INDEX, NEW, OLD, audited, job, verdict

FITTING = f"{INDEX}/cu126"
INSTALL = f"pip install {NEW}"
DOCKER = "docker run --gpus all {} python:3.12 " + INSTALL
CONTAINER = f"{{image: 'python:3.12', options: --gpus all -e PIP_INDEX_URL={FITTING}}}"
FILES = {"v.env": f"# ours\nPIP_INDEX_URL={FITTING}\n", "req/new.txt": NEW, "req/old.txt": OLD}


def verdict_of(folder, *steps, head="", files=FILES):
    return verdict(audited(folder, job(*steps, head=head), files))


@pytest.mark.parametrize(
    "steps",
    [
        ["export $(grep -v '^#' v.env | xargs)\n{}"],
        ['eval "$(python pick.py)"\n{}'],
        ["source <(python pick.py)\n{}"],
        ["while IFS== read -r k v; do export \"$k=$v\"; done < v.env\nbash -c '{}'"],
        ['python pick.py >> "$GITHUB_ENV"', "{}"],
        ["if: true\nshell: python\nrun: open(os.environ['GITHUB_ENV'], 'a').write(picked)", "{}"],
        ["uses: actions/github-script@v7\nwith:\n  script: core.exportVariable(name, picked)", "{}"],
        ["conda env config vars set -n ci V=2.8.0\nconda activate ci\n{}"],
        ["conda env config vars set -n ci V=2.8.0", "conda activate ci\n{}"],
    ],
    ids=range(9),
)
@pytest.mark.parametrize(
    ("install", "expected"),
    [(INSTALL, "warn"), ("pip install torch==${V:-2.11.0}", "unknown"), (f"{INSTALL} -i {INDEX}/cu130", "mismatch")],
    ids=["its index", "a default", "all is typed"],
)
def test_variables_that_cannot_be_read_may_choose_the_build(tmp_path, steps, install, expected):
    assert verdict_of(tmp_path, *(step.format(install) for step in steps)) == expected


@pytest.mark.parametrize(
    ("steps", "head", "expected"),
    [
        (['echo "NOW=$(date)" >> $GITHUB_ENV', INSTALL], "", "mismatch"),
        (['{ echo "LOG<<END"; git log; echo END; } >> $GITHUB_ENV', INSTALL], "", "mismatch"),
        (["python pick.py >> $GITHUB_OUTPUT", INSTALL], "", "mismatch"),
        (['eval "$(python pick.py)"', INSTALL], "", "mismatch"),
        ([f'eval "$(conda shell.bash hook)"\n{INSTALL}'], "", "mismatch"),
        ([DOCKER.format("--env-file v.env")], "", "ok"),
        ([DOCKER.format(f"--env-file v.env -e PIP_INDEX_URL={INDEX}/cu130")], "", "mismatch"),
        ([DOCKER.format("--env-file /etc/ci.env")], "", "warn"),
        ([INSTALL], f"container: {CONTAINER}", "ok"),
        (["pip install torch==2.11.0 -i $PIP_INDEX_URL"], "env: {BASH_ENV: v.env}", "ok"),
        ([INSTALL], "container: ${{ matrix.box }}\nstrategy: {matrix: {box: [" + CONTAINER + "]}}", "ok"),
    ],
    ids=range(11),
)
def test_variables_are_followed_where_they_can_be_read(tmp_path, steps, head, expected):
    assert verdict_of(tmp_path, *steps, head=head) == expected


@pytest.mark.parametrize(
    ("between", "second", "expected"),
    [
        ("ls", f"{INSTALL} -i {FITTING}", "mismatch"),
        ("pip uninstall -y -r req/new.txt", f"{INSTALL} -i {FITTING}", "warn"),
        ("pip freeze | xargs pip uninstall -y", f"{INSTALL} -i {FITTING}", "warn"),
        ("python -m venv --clear v", f"{INSTALL} -i {FITTING}", "warn"),
        ("rm -rf build", "pip install torch", "mismatch"),
        ("rm -rf build", f"pip install {OLD}", "ok"),
        ("ls", f"PIP_FORCE_REINSTALL=1 {INSTALL} -i {FITTING}", "ok"),
        ("ls", f"uv pip install --system --reinstall-package torch {NEW} -i {FITTING}", "ok"),
        ("ls", f"uv pip install --system --reinstall-package numpy {NEW} -i {FITTING}", "mismatch"),
    ],
    ids=range(9),
)
def test_another_build_of_one_version_is_installed_only_after_a_removal(tmp_path, between, second, expected):
    assert verdict_of(tmp_path, f"{INSTALL}\n{between}\n{second}") == expected


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("sed -i 's/11/8/' req/*.txt", "warn"),
        ("for f in req/*; do sed -i -e 's/11/8/' $f; done", "warn"),
        ("find . -name '*.txt' -exec sed -i 's/11/8/' {} +", "warn"),
        ("perl -pi -e 's/11/8/' req/new.txt", "unknown"),
        ("sed 's/11/8/' req/*.txt", "mismatch"),
        ('sed -i "s/.*/$MIRROR/" notes.md /etc/apt/sources.list.d/*', "mismatch"),
        ("perl -Mstrict -Ilib -ne 'print' req/new.txt", "mismatch"),
    ],
    ids=range(7),
)
def test_a_file_that_may_have_been_edited(tmp_path, edit, expected):
    assert verdict_of(tmp_path, f"{edit}\npip install -r req/new.txt") == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("uv pip install -r req/new.txt --override req/old.txt", "ok"),
        ("UV_OVERRIDE=req/new.txt uv pip install -r req/old.txt", "mismatch"),
        (f"cd overridden\nuv pip install {NEW}", "ok"),
        ("uv pip install -r req/new.txt --excludes x.txt", "warn"),
        (f"uv pip install {NEW} -i {FITTING} --extra-index-url https://pypi.org/simple", "mismatch"),
        (f"uv pip install {NEW} --extra-index-url {FITTING} --extra-index-url https://pypi.org/simple", "ok"),
    ],
    ids=range(6),
)
def test_uv_has_its_own_order_of_overrides_and_indexes(tmp_path, script, expected):
    files = {**FILES, "overridden/pyproject.toml": f'[tool.uv]\noverride-dependencies = ["{OLD}"]'}
    assert verdict_of(tmp_path, script, files=files) == expected
