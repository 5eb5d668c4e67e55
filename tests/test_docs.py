"""The manual's examples, run in order, each page in a folder of its own.

- A `yaml`, `toml` or `python` block starts with a comment that names its file, and is saved there.
- A `console` block is run, and must print what it shows; `...` stands for any text. A command must exit 0, unless
  `echo $?` follows.
- An `sh` block needs what a test does not have, so its flags are only parsed.
"""

import doctest
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import click
import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ci_matrix.agent.profiling.settings import SETTING_NAMES
from ci_matrix.cli.main import cli
from ci_matrix.project.schema import json_schemas
from tests.support.act import ACTION, run_workflow
from tests.support.cli import CHECKOUT, write_files
from tests.support.machines import gaudi, hl_list, hl_table
from tests.support.records import example_month, save
from tests.support.tools import actionlint, github_parser, run, tool

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
COMMANDS = {name: cli.get_command(None, name) for name in cli.list_commands(None)}
ENV = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text())


def given_files(page, folder):
    """What a page says that its reader already has."""
    if page.name == "README.md":
        shutil.copy(CHECKOUT / "ci-matrix.yaml", folder)
        for name in ("runners", "workflows"):
            shutil.copytree(CHECKOUT / name, folder / name)
    if page.name in ("explain.md", "history.md"):
        save(folder / "records", *example_month())
    write_files(folder, {f"hl-smi-{v}.txt": hl_table(v) + hl_list(v, [v] * 8) for v in ("1.18.0", "1.19.1")})


def check_console(text, folder):
    for command, shown, code in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", text):
        done = subprocess.run(
            ["bash", "-c", f"{command} 2>&1"], cwd=folder, env=ENV, stdout=subprocess.PIPE, text=True, timeout=120
        )
        pattern = shown.replace("\n...\n", "\n...")
        assert doctest.OutputChecker().check_output(pattern, done.stdout, doctest.ELLIPSIS), done.stdout
        assert done.returncode == int(code or 0), command


def check_flags(text):
    for words in (shlex.split(line, comments=True) for line in text.splitlines() if line.startswith("ci-matrix ")):
        command, words = COMMANDS[words[1]], words[2:]
        if isinstance(command, click.Group):
            command, words = command.commands[words[0]], words[1:]
        command.make_parser(click.Context(command)).parse_args(words)


@pytest.mark.system
@each_page
def test_the_examples(page, tmp_path):
    given_files(page, tmp_path)
    for language, text in blocks(page):
        if language == "console":
            check_console(text, tmp_path)
        elif language == "sh":
            check_flags(text)
        elif language != "mermaid":
            write_files(tmp_path, {re.match(r"# (\S+)\n", text)[1]: text})
    if workflows := list(tmp_path.glob(".github/workflows/*")):
        assert actionlint(*workflows) + github_parser(*workflows) == []
    if (tmp_path / ".pre-commit-config.yaml").exists():
        run(tool("pre-commit"), "validate-config", cwd=tmp_path, env={**ENV, "PRE_COMMIT_HOME": str(tmp_path)})


@pytest.mark.system
@pytest.mark.parametrize(("driver", "verdict"), [("1.19.1", "passed"), ("1.18.0", "mismatch")])
def test_the_hand_written_workflow_under_act(tmp_path, driver, verdict):
    text = dict(blocks(CHECKOUT / "docs/action.md"))["yaml"].replace("acme/ci-matrix@COMMIT", ACTION)
    folder = write_files(tmp_path, {".github/workflows/guarded.yml": text})
    tools = {**gaudi(driver), "pytest": "#!/bin/sh\necho 1 passed\n"}
    assert run_workflow(folder, tools=tools).record().verdict == verdict


def anchor_of(heading):
    """Returns the anchor that GitHub gives a heading, which drops its punctuation."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in map(anchor_of, headings), f"{path}#{anchor}"


def test_the_architecture_page_names_what_exists():
    page = (CHECKOUT / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w/]+\.(?:py|sh|json))(?:::(\w+))?`", page)
    assert len(named) > 40
    for path, name in named:
        source = (CHECKOUT / (path if path.startswith("tests/") else f"ci_matrix/{path}")).read_text()
        assert not name or re.search(rf"(?m)^(?:class |def )?{name}\b", source), f"{path}::{name}"


def test_every_flag_key_and_input_is_in_the_manual():
    flags = {flag for command in COMMANDS.values() for each in command.params for flag in each.opts if "--" in flag}
    words = {flag.removeprefix("--") for flag in flags if flag not in MANUAL} | set(SETTING_NAMES)
    for name, schema in json_schemas().items():
        parts = [schema] if name.startswith("record") else [schema, *schema.get("$defs", {}).values()]
        words |= {key for part in parts for key in part.get("properties", {})}
    for action in ("action.yml", "watchdog/action.yml"):
        words |= set(yaml.safe_load((CHECKOUT / action).read_text())["inputs"])
    assert [word for word in sorted(words) if not re.search(f"`{word}[`:]", MANUAL)] == []


@pytest.mark.parametrize(
    ("name", "files"), [("settings", "ci-matrix.yaml"), ("runner", "runners/*"), ("workflow", "workflows/*.yml")]
)
def test_the_schemas_take_the_example_fleet(name, files):
    schema = json_schemas()[f"{name}.schema.json"]
    for path in CHECKOUT.glob(files):
        document = {"on" if key is True else key: value for key, value in yaml.safe_load(path.read_text()).items()}
        jsonschema.validate(document, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**document, "jobs": {"tests": {"accelerator": {"imgae": "cuda"}}}}, schema)


def test_the_saved_schemas_are_up_to_date():
    saved = {path.name: json.loads(path.read_text()) for path in CHECKOUT.glob("ci_matrix/schemas/*")}
    assert saved == json_schemas(), "run scripts/write-schemas"


def test_completion_in_bash():
    (line,) = re.findall(r"\| bash \| `(.*)` \|", MANUAL)
    press_tab = "COMP_WORDS=(ci-matrix render --pu) COMP_CWORD=2; _ci_matrix_completion ci-matrix; echo $COMPREPLY"
    assert run("bash", "-c", f"{line}; {press_tab}", env=ENV) == "--pull-pins\n"


def test_the_watchdogs_pins_cover_the_dependencies():
    lines = (CHECKOUT / "watchdog/requirements.txt").read_text().splitlines()[1:]
    pinned = {pin.name: next(iter(pin.specifier)).version for pin in map(Requirement, lines)}
    for needed in (Requirement(text) for text in requires("ci-matrix") if "extra ==" not in text):
        assert pinned[canonicalize_name(needed.name)] in needed.specifier
