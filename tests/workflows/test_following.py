"""How audit follows a workflow's expressions to its runners and images."""

import pytest

from ci_matrix.project.model import Images
from ci_matrix.project.yaml_nodes import parse_yaml
from ci_matrix.workflows.analyser import Analyser
from ci_matrix.workflows.runners import Fleet
from ci_matrix.workflows.scripts.reader import ScriptReader
from ci_matrix.workflows.scripts.syntax import parse_script
from tests.support.cli import ci_matrix, write_files
from tests.support.projects import workflow

A, B = "nvidia/cuda:12.4.1-base", "nvidia/cuda:13.0.0-base"
STEPS = "\nsteps: [{run: pytest}]"


def variants(text, files=None):
    """Each as its runner, then its software, with a question mark after what is in doubt."""
    jobs = Analyser(Fleet([]), Images({}), (files or {}).get).jobs(parse_yaml(text, ".github/workflows/a.yml"))
    shown = (
        " ".join([str(variant.selector), *(f"{use.software}{'?' * bool(use.doubt)}" for use in variant.requirements)])
        for job in jobs[-1:]
        for variant in job.variants
    )
    return sorted(set(shown))


def dispatch(inputs, trigger="workflow_dispatch"):
    return f"{{{trigger}: {{inputs: {inputs}}}}}"


@pytest.mark.parametrize(
    ("on", "job", "expected"),
    [
        (dispatch("{r: {default: gpu-a}}"), "runs-on: ${{ inputs.r }}", ["[gpu-a]"]),
        (dispatch("{r: {default: gpu-a}}", "workflow_call"), "runs-on: ${{ inputs.r }}", ["[gpu-a]"]),
        (dispatch("{r: {}}"), "runs-on: ${{ github.event.inputs.r || 'gpu-a' }}", ["[gpu-a]"]),
        (
            dispatch("{r: {type: choice, options: [gpu-a, gpu-b]}}"),
            "runs-on: [self-hosted, '${{ inputs.r }}']",
            ["[self-hosted, gpu-a]", "[self-hosted, gpu-b]"],
        ),
        (dispatch('{r: {default: \'["x", "gpu"]\'}}'), "runs-on: ${{ fromJSON(inputs.r) }}", ["[x, gpu]"]),
        ("push", "runs-on: ${{ vars.R || 'gpu-a' }}", ["None", "[gpu-a]"]),
        ("push", "runs-on: ${{ github.repository == 'a/b' && 'gpu-a' || 'ubuntu-latest' }}", ["[gpu-a]"]),
        ("push", "runs-on: ${{ github.event_name == 'schedule' && 'gpu-a' || 'gpu-b' }}", ["[gpu-b]"]),
        (
            "[push, pull_request]",
            "if: github.event_name == 'push'\nruns-on: ${{ github.event_name == 'push' && 'gpu-a' || 'gpu-b' }}",
            ["[gpu-a]"],
        ),
        (
            "push",
            "runs-on: >-\n  ${{ contains(github.ref, 'x') && fromJSON('[\"gpu\", \"a\"]')\n"
            '  || fromJSON(\'{"group": "gpus"}\') }}',
            ["[gpu, a]", "group gpus"],
        ),
        (
            "push",
            'strategy:\n  matrix: ${{ fromJSON(\'{"m":["a100","h100"]}\') }}\n'
            "runs-on: ${{ format('x-{0}', matrix.m) }}",
            ["[x-a100]", "[x-h100]"],
        ),
        # One condition decides both, so the two are never crossed.
        (
            dispatch("{new: {type: boolean}}"),
            f"runs-on: ${{{{ inputs.new && 'b200' || 'v100' }}}}\ncontainer: ${{{{ inputs.new && '{B}' || '{A}' }}}}",
            ["[b200] cuda 13.0.0", "[v100] cuda 12.4.1"],
        ),
        # Nobody need ever choose both of two values that are not the defaults.
        (
            dispatch(f"{{r: {{type: choice, options: [v100, b200]}}, i: {{type: choice, options: ['{A}', '{B}']}}}}"),
            "runs-on: ${{ inputs.r }}\ncontainer: ${{ inputs.i }}",
            ["[b200] cuda 12.4.1?", "[b200] cuda 13.0.0?", "[v100] cuda 12.4.1", "[v100] cuda 13.0.0?"],
        ),
    ],
    ids=range(13),
)
def test_every_branch_is_followed(on, job, expected):
    assert variants(workflow(job + STEPS, on)) == expected


@pytest.mark.parametrize("flags", ["${GPU_FLAG:-}", "$GPU_FLAG", '"${MOUNTS[@]}"', "${X:+--gpus all}", "$(cat flags)"])
def test_a_variable_of_options_is_not_an_image(flags):
    assert variants(workflow(f"runs-on: gpu\nsteps:\n  - run: docker run --gpus 1 {flags} {A} pytest")) == [
        "[gpu] cuda 12.4.1"
    ]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (
            "{runner: linux.g5.nvidia.gpu, gpu-arch-type: cuda, gpu-arch-version: '13.0', docker-image: ours}",
            "[linux.g5.nvidia.gpu] cuda 13.0",
        ),
        (f"{{runs-on: '[\"self-hosted\", \"gpu\"]', container_image: '{A}'}}", "[self-hosted, gpu] cuda 12.4.1"),
        ("{build-runner: large, test-runner: h100, cuda_version: 12.6.3}", "[h100] cuda 12.6.3"),
        ("{runner: gpu, script: 'pip install torch==2.11.0'}", "[gpu] cuda 13.0"),
        ("{node_type: gpu-l4-latest-1}", "None"),
    ],
    ids=range(5),
)
def test_a_remote_workflow_is_read_from_its_inputs(inputs, expected):
    assert variants(workflow(f"uses: acme/infra/.github/workflows/job.yml@v1\nwith: {inputs}")) == [expected]


def test_outputs_lead_to_an_earlier_jobs_runner_matrix_and_image():
    text = f"""
        on: push
        jobs:
          first:
            runs-on: gpu-pool
            outputs: {{name: "${{{{ runner.name }}}}", images: "${{{{ steps.s.outputs.images }}}}"}}
            steps:
              - id: s
                run: echo 'images=["ours", "{B}"]' >> "$GITHUB_OUTPUT"
              - run: docker build -t ours .
          second:
            needs: first
            runs-on: ${{{{ needs.first.outputs.name }}}}
            strategy: {{matrix: {{image: "${{{{ fromJSON(needs.first.outputs.images) }}}}"}}}}
            steps: [{{run: "docker run --gpus all ${{{{ matrix.image }}}}"}}]
    """
    assert variants(text, {"Dockerfile": f"FROM {A}"}) == ["[gpu-pool] cuda 12.4.1", "[gpu-pool] cuda 13.0.0"]


def test_workflows_and_jobs_that_refer_to_each_other_come_to_an_end():
    text = """
        on: [push, workflow_call]
        jobs:
          again: {uses: ./.github/workflows/a.yml, with: {n: "${{ inputs.n }}x"}}
          a: {needs: b, runs-on: "${{ needs.b.outputs.on }}", outputs: {on: "${{ runner.name }}"}}
          b: {needs: a, runs-on: [gpu, "${{ needs.a.outputs.on }}"], outputs: {on: "${{ runner.name }}"},
              steps: [run: x]}
    """
    assert variants(text, {".github/workflows/a.yml": text}) == ["None"]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("name: Tests (8 GPU)\nruns-on: ${{ vars.R }}", ["None"]),
        ("runs-on: ${{ vars.R }}\nenv: {GPU_ARCH: x}", ["None"]),
        ("name: Build for GPU\nruns-on: ${{ vars.R }}", []),
        ("name: Tests (8 GPU)\nruns-on: large", []),
        ("runs-on: large\ncontainer: quay.io/ascend/vllm-ascend:nightly-cpu", []),
        (f"runs-on: linux-cpu-8\ncontainer: {A}", []),
        (f"runs-on: linux-cpu-8\ncontainer: {{image: '{A}', options: --gpus all}}", ["[linux-cpu-8] cuda 12.4.1"]),
    ],
    ids=range(7),
)
def test_which_jobs_use_an_accelerator_where_the_labels_name_none(job, expected):
    assert variants(workflow(job + STEPS)) == expected


def test_a_called_workflow_is_followed_once_for_each_call_and_its_scripts_are_parsed_once(tmp_path, monkeypatch):
    call = "strategy: {matrix: {n: [1, 2, 3]}}\nuses: ./.github/workflows/b.yml\nwith: {n: '${{ matrix.n }}'}"
    files = {
        ".github/workflows/a.yml": workflow(call),
        ".github/workflows/b.yml": workflow("runs-on: gpu\nsteps: [{run: sh c.sh}]", "workflow_call"),
        "c.sh": "pytest",
    }
    followed = []
    read = ScriptReader.read
    monkeypatch.setattr(ScriptReader, "read", lambda *arguments: followed.append(read(*arguments)))
    parse_script.cache_clear()
    ci_matrix(write_files(tmp_path, files), "audit")
    assert (len(followed), parse_script.cache_info().misses) == (3, 2)
