"""How much adopting ci-matrix adds to a repository, and the copy of the action."""

import shutil
import zipfile

import pytest

from tests.support.act import commit
from tests.support.cli import CHECKOUT, ci_matrix, write_files
from tests.support.machines import GAUDI_IMAGE
from tests.support.projects import SETTINGS, WITH_THE_COPY, project, runner, snapshot, workflow
from tests.support.tools import run

FILE, COPY = ".github/workflows/nightly.yml", ".github/actions/ci-matrix"
JOB = f"""\
runs-on: [self-hosted, gaudi2]
container:
  image: {GAUDI_IMAGE.format("1.18.0")}
  options: --runtime=habana
steps:
  - uses: actions/checkout@v4
    env:
      TOKEN: ${{{{ secrets.TOKEN }}}}
"""
STEPS = """\
  - name: Plain
    run: pytest
  - run: make
    shell: bash -l {0}
  - run: print(1)
    shell: python
  - uses: ./.github/actions/test
"""


@pytest.mark.parametrize(("settings", "most_files", "most_lines"), [(SETTINGS, 6, 20), (WITH_THE_COPY, 14, 30)])
@pytest.mark.parametrize("first_step", ["", "  - uses: conda-incubator/setup-miniconda@v3\n"])
def test_adopting_a_workflow_is_a_small_diff(tmp_path, settings, most_files, most_lines, first_step):
    text = workflow(JOB + first_step + STEPS * 30, on="{schedule: [{cron: '0 0 * * *'}]}")
    text += "defaults: {run: {working-directory: src}}\n"
    write_files(tmp_path, {FILE: text, "ci-matrix.yaml": settings})
    for command in (["init"], ["import", FILE], ["render", "--force"]):
        assert ci_matrix(tmp_path, *command).code == 0
    assert len(snapshot(tmp_path)) <= most_files
    added = (tmp_path / FILE).read_text().count("\n") - text.count("\n")
    assert added - 1 <= most_lines  # the file's header is not the job's


@pytest.fixture
def folder(tmp_path):
    project(tmp_path / "project", runners={"runner-x": runner("1.19.1")}, settings=WITH_THE_COPY)
    assert ci_matrix(tmp_path / "project", "render").code == 0
    return tmp_path / "project"


def test_the_copy_is_the_same_each_time(folder):
    before = snapshot(folder)
    shutil.rmtree(folder / COPY)
    assert ci_matrix(folder, "render").code == 0 and snapshot(folder) == before


def test_the_copy_holds_every_file_of_the_package(folder):
    tracked = set(run("git", "ls-files", "ci_matrix", cwd=CHECKOUT).split()) - {"ci_matrix/py.typed"}
    with zipfile.ZipFile(folder / COPY / "ci_matrix.zip") as archive:
        assert tracked and tracked <= set(archive.namelist())


def repack(archive, edits):
    with zipfile.ZipFile(archive) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(archive, "w") as new:
        for name, data in {**members, **{name: edit(members.get(name)) for name, edit in edits.items()}}.items():
            new.writestr(name, data)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda archive: repack(archive, {}), 0),  # another zlib's bytes
        (lambda archive: repack(archive, {"ci_matrix/__init__.py": bytes.swapcase}), 1),
        (lambda archive: repack(archive, {"ci_matrix/more.py": lambda _: b""}), 1),
        (lambda archive: archive.write_bytes(archive.read_bytes()[:999]), 1),
        (lambda archive: archive.unlink(), 1),
        (lambda archive: archive.with_name("action.yml").write_text("name: other"), 1),
    ],
)
def test_check_verifies_what_the_copy_holds(folder, change, code):
    change(folder / COPY / "ci_matrix.zip")
    assert ci_matrix(folder, "render", "--check").code == code
    assert ci_matrix(folder, "render").code == ci_matrix(folder, "render", "--check").code == 0


def test_the_copy_survives_a_projects_git_settings(folder):
    commit(write_files(folder, {".gitignore": "*.zip\n*.txt\n", ".gitattributes": "* text eol=crlf\n"}))
    run("git", "clone", "--quiet", folder, folder.parent / "clone")
    assert snapshot(folder.parent / "clone" / COPY) == snapshot(folder / COPY)
    assert ci_matrix(folder.parent / "clone", "render", "--check").code == 0


@pytest.mark.parametrize("settings", [WITH_THE_COPY, SETTINGS])
def test_a_large_copy_is_removed_and_nothing_else(folder, settings):
    small = set(snapshot(folder / COPY)) if settings == WITH_THE_COPY else set()
    old = ["ci_matrix/__init__.py", "ci_matrix/adopt/audit.py", "ci_matrix/vendors/gaudi.json"]
    listed = [*old, "notes", "../../../ci-matrix.yaml", "ci_matrix/../../../mine.py", "ci_matrix/link/mine.py"]
    write_files(folder / COPY, dict.fromkeys([*old, "notes", "../../mine.py"], "x"))
    (folder / COPY / "ci_matrix/link").symlink_to(folder / ".github")
    with (folder / COPY / "FILES").open("a") as manifest:
        print(*listed, sep="\n", file=manifest)
    assert ci_matrix(write_files(folder, {"ci-matrix.yaml": settings}), "render").code == 0
    assert set(snapshot(folder / COPY)) == {*small, "notes"} and not (folder / COPY / "ci_matrix/adopt").exists()
    assert (folder / ".github/mine.py").exists() and (folder / "ci-matrix.yaml").exists()


def test_a_schema_that_an_editor_is_pointed_to_is_a_plain_file(folder):
    schema = f"{COPY}/ci_matrix/schemas/runner.schema.json"
    assert not (folder / schema).exists()
    write_files(folder, {"runners/runner-x.yaml": f"# yaml-language-server: $schema=../{schema}\n{runner('1.19.1')}"})
    assert ci_matrix(folder, "render").code == 0 and (folder / schema).exists()
