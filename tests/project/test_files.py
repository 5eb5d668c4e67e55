"""Users' files, as people really write them, and beside the message that a bad one gives."""

import pytest

from ci_matrix.project.load import load_project
from ci_matrix.project.schema import limits_in
from tests.support.cli import ci_matrix, write_files
from tests.support.projects import project, runner, simple_job, snapshot, workflow

RUNNER, SETTINGS, WORKFLOW = "runners/a.yaml", "ci-matrix.yaml", "workflows/a.yml"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("name", "text", "line", "words"),
    [
        (RUNNER, "kind: gaudi\nlabels: [a]\nfirmwear: 1.18.0", 3, "did you mean 'firmware'"),
        (
            RUNNER,
            "kind: gaudi\nlabels: [a]\ndriver: 1.18\ndriver: 1.19",
            4,
            "duplicate key 'driver', first set on line 3",
        ),
        (RUNNER, "kind: gaudi\nlabels: [a]\ndriver: latest", 3, "not a gaudi driver version"),
        (RUNNER, "kind: gaudi\nlabels: [a]\nfirmware: hl-1.18.0-fw-53.1.1.1", 3, "only the tool's"),
        (RUNNER, "kind: cuda\nlabels: [a]\ndriver: 12.4", 3, "not CUDA's"),
        (RUNNER, "kind: tpu\nlabels: [a]", 1, "gaudi, cuda, rocm, xpu"),
        (RUNNER, "kind: cuda", 1, "neither 'labels' nor 'group'"),
        (RUNNER, "kind: cuda\nlabels: a, b", 2, "holds a comma"),
        (RUNNER, "kind: cuda\nlabels: [a]\nssh: -oProxyCommand=x", 3, "not an SSH destination"),
        (RUNNER, "kind: cuda\n\tlabels: [a]", 2, "not tabs"),
        (RUNNER, "kind:\xa0cuda\nlabels: [a]", 1, "a no-break space follows"),
        (RUNNER, "kind: cuda\nlabels:\xa0[a]\nmodel: H100", 2, "a no-break space follows"),
        (RUNNER, "maintenance: |\n  note:\xa0away\nkind: cuda\nlabels: [a]\n\tmodel: b", 5, "not tabs"),
        (RUNNER, "kind:\xa0cuda\n\n# a comment\nlabels: [a]", 1, "a no-break space follows"),
        (RUNNER, "```yaml\nkind: cuda\n```", 1, "Markdown fence"),
        (RUNNER, b"kind: cuda\n# caf\xe9", 2, "not UTF-8"),
        (RUNNER, BOMB, 7, "aliases expand past the limit"),
        (RUNNER, "a: " + "[" * 50_000, 1, "nesting is deeper"),
        (SETTINGS, "watchdog: {cron: '61 * * * *'}", 1, "cron"),
        (SETTINGS, "output: ../elsewhere", 1, "not a path inside the project"),
        (SETTINGS, "output: workflows", 1, "where the project's own files are"),
        (SETTINGS, "images:\n  a: {dockerfile: missing}", 2, "cannot read it"),
        (WORKFLOW, workflow(simple_job("{image: nxet}")), 7, "unknown image alias 'nxet'"),
        (WORKFLOW, workflow(simple_job("{stall-timeout: 15}")), 7, "has no unit"),
        (WORKFLOW, workflow(simple_job("{progress: '('}")), 7, "not a regular expression"),
        (WORKFLOW, workflow(simple_job("{on-hang: kill}")), 7, "write stop or warn"),
        (WORKFLOW, workflow(simple_job("{name: a b}")), 7, "part of a job's id"),
        (WORKFLOW, workflow(simple_job("{image: a b/c}")), 7, "not an image's name"),
        (SETTINGS, "pins: {actions/checkout: a b}", 1, "not a commit or tag"),
        (SETTINGS, "images: {image: {sofware: a}}", 1, "did you mean 'software'"),
        (WORKFLOW, workflow(simple_job("{requires: {driver: '>>1'}}")), 7, "not a version specifier"),
        (WORKFLOW, workflow(simple_job("{events: [push]}")), 7, "not a trigger"),
        (WORKFLOW, workflow(simple_job().replace("accelerator", "acelerator")), 7, "did you mean 'accelerator'"),
        (
            WORKFLOW,
            workflow(simple_job("{targets: [{name: a}, {name: b}]}", "outputs: {a: b}")),
            8,
            "cannot have outputs",
        ),
        (WORKFLOW, workflow(simple_job("{targets: [{name: a}, {name: a}]}")), 7, "a second job with the id"),
        (WORKFLOW, workflow(simple_job("{}") + "\n    timeout-minutes: 361"), 11, "from 1 to 360"),
        (
            WORKFLOW,
            workflow(simple_job("{}", f"strategy: {{matrix: {{a: {[*range(17)]}, b: {[*range(16)]}}}}}")),
            8,
            "272 jobs",
        ),
        (
            WORKFLOW,
            workflow(simple_job("{}") + "\n  # " + "x" * 512_000),
            1,
            "GitHub ignores a workflow of over 512,000",
        ),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else None,
)
def test_bad_input_names_the_place_the_cause_and_writes_nothing(tmp_path, name, text, line, words):
    before = snapshot(write_files(tmp_path, {name: text}))
    result = ci_matrix(tmp_path, "render")
    assert result.code == 2 and snapshot(tmp_path) == before
    assert any(said.startswith(f"{name}:{line}: ") and words in said for said in result.err.splitlines()), result.err


def test_all_errors_come_at_once_also_as_json(tmp_path):
    write_files(tmp_path, {RUNNER: "kind: gaudi\nlabls: [a]\ndevices: x\ndriver: y", SETTINGS: "imagez: {}"})
    found = ci_matrix(tmp_path, "render", "--format", "json").json["findings"]
    assert [(each["file"], each["line"]) for each in found] == [
        (SETTINGS, 1),
        *((RUNNER, line) for line in (1, 2, 3, 4)),
    ]


def test_limits_stay_as_typed_and_a_word_is_lowered(tmp_path):
    block = "{timeout: 1H, exit-timeout: '${{ vars.A }}', progress: Ok, on-hang: WARN}"
    (job,) = load_project(write_files(tmp_path, {WORKFLOW: workflow(simple_job(block))})).workflows[0].jobs
    expected = {"exit-timeout": "${{ vars.A }}", "timeout": "1H", "progress": "Ok", "on-hang": "warn"}
    assert limits_in(job.targets[0].keys) == expected


def test_versions_stay_text(tmp_path):
    write_files(tmp_path, {"runners/a.yml": "kind: Gaudi\ngroup: lab\ndriver: 1.20\nfirmware:\n"})
    host = load_project(tmp_path).runners[0].host
    assert (host.kind, host.driver, host.firmware) == ("gaudi", "1.20", None)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: f"---\n{text.rstrip()}",
    ],
)
def test_files_as_editors_save_them_give_the_same_result(tmp_path, save):
    project(tmp_path, runners={"a": runner(), "b": runner("1.19.1", "self-hosted, gaudi2, new")})
    clean = ci_matrix(tmp_path, "matrix", "--format", "json").json["include"]
    write_files(tmp_path, {name: save(data.decode()).encode() for name, data in snapshot(tmp_path).items()})
    assert ci_matrix(tmp_path, "matrix", "--format", "json").json["include"] == clean != []
    assert ci_matrix(tmp_path, "render").code == ci_matrix(tmp_path, "render", "--check").code == 0


def test_an_alias_from_a_dockerfile(tmp_path):
    write_files(
        tmp_path,
        {
            SETTINGS: "images: {built: {dockerfile: ci/Dockerfile}}",
            "ci/Dockerfile": "ARG V=12.8.1\nFROM nvidia/cuda:$V-devel",
        },
    )
    assert str(load_project(tmp_path).images.resolve("built").software) == "cuda 12.8.1"
