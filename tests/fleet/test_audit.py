import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.machines import GAUDI_IMAGE
from tests.support.projects import project, runner, workflow

FILE, NEXT = ".github/workflows/nightly.yml", GAUDI_IMAGE.format("1.20.0")
ON_GAUDI = "runs-on: [self-hosted, gaudi2]\ntimeout-minutes: 60\n"
PYTEST = "\nsteps:\n  - run: pytest"


def audited(folder, job, **files):
    write_files(folder, {FILE: workflow(job), "runners/x.yaml": runner(), **files})
    return ci_matrix(folder, "audit", "--format", "json")


def rules(result):
    return [finding["rule"] for finding in result.json["findings"]]


def mismatched_lines(folder, result):
    found = (finding for finding in result.json["findings"] if finding["verdict"] == "mismatch")
    return [(folder / finding["file"]).read_text().split("\n")[finding["line"] - 1].strip() for finding in found]


@pytest.mark.parametrize(
    ("job", "line"),
    [
        (f"container: {NEXT}{PYTEST}", f"container: {NEXT}"),
        (f"container:\n  options: --ipc=host\n  image: docker://{NEXT}{PYTEST}", f"image: docker://{NEXT}"),
        (
            f"strategy:\n  matrix:\n    i:\n    - {GAUDI_IMAGE.format('1.18.0')}\n    - {NEXT}\n"
            f"container: ${{{{ matrix.i }}}}{PYTEST}",
            f"- {NEXT}",
        ),
        (
            f'env:\n  IMAGE: {NEXT}\nsteps:\n  - run: docker run --rm -v $PWD:/w $EXTRA "$IMAGE" pytest',
            f"IMAGE: {NEXT}",
        ),
        (f"env:\n  IMAGE: {NEXT}\nsteps:\n  - run: ./ci/test.sh", f"IMAGE: {NEXT}"),
        (
            f"steps:\n  - run: |\n      # docker run {NEXT}\n"
            f"      sudo docker run --privileged -it \\\n        --name 'a b' \\\n        {NEXT} \\\n        pytest",
            f"{NEXT} \\",
        ),
        (
            f"steps:\n  - run: |\n      V=1.20.0\n      docker run --privileged {GAUDI_IMAGE.format('${V}')}",
            f"docker run --privileged {GAUDI_IMAGE.format('${V}')}",
        ),
        (
            "steps:\n  - run: docker build -t ci --build-arg V=1.20.0 -f ci/Dockerfile .\n"
            "  - run: docker run --privileged ci",
            "- run: docker run --privileged ci",
        ),
        (
            f"steps:\n  - run: |\n      cat <<'EOF' > D\n      FROM {NEXT}\n      EOF\n"
            f"  - run: docker build -t ci -f D . && docker run --privileged ci",
            f"FROM {NEXT}",
        ),
    ],
    ids=range(9),
)
def test_an_image_is_found_wherever_it_is_named(tmp_path, job, line):
    result = audited(tmp_path, ON_GAUDI + job, **{"ci/Dockerfile": f"ARG V=1.18.0\nFROM {GAUDI_IMAGE.format('$V')}"})
    assert (result.code, mismatched_lines(tmp_path, result)) == (1, [line])


def test_a_local_reusable_workflow_is_audited_as_it_is_called(tmp_path):
    called = workflow(
        "runs-on: ${{ inputs.on }}\ncontainer: ${{ inputs.image }}" + PYTEST,
        "{workflow_call: {inputs: {on: {default: gaudi2}, image: {}}}}",
    )
    result = audited(
        tmp_path,
        f"uses: ./.github/workflows/called.yml\nwith:\n  image: {NEXT}",
        **{".github/workflows/called.yml": called},
    )
    assert mismatched_lines(tmp_path, result) == [f"image: {NEXT}"]
    assert sorted(rules(result)) == ["gaudi-release", "no-hang-protection", "no-timeout"]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("runs-on: ubuntu-latest\ncontainer: nvidia/cuda:12.4.1-devel\nsteps: [{run: nvidia-smi}]", []),
        ("runs-on: [self-hosted, linux]" + PYTEST, []),
        ("runs-on: cpu-builder\ncontainer: nvidia/cuda:12.4.1-devel" + PYTEST, []),
        (
            f"runs-on: ${{{{ needs.a.outputs.on }}}}\n"
            f"steps:\n  - run: docker build -t a - <<EOF\n\n      FROM {NEXT}\n\n      EOF",
            [],
        ),
        ("runs-on: {group: gpu-pool}" + PYTEST, ["no-timeout", "no-hang-protection", "untracked-runner"]),
        ("runs-on: big\nsteps: [{run: amd-smi, timeout-minutes: 5}]", ["no-hang-protection", "untracked-runner"]),
        (
            "runs-on: h100\ntimeout-minutes: 2h\n"
            "steps: [{run: a, shell: 'ci-matrix guard -- sh {0}', timeout-minutes: 400}]",
            ["invalid-timeout", "invalid-timeout", "untracked-runner"],
        ),
        (ON_GAUDI + "container: {image: acme/ci:main}" + PYTEST, ["unknown-release", "no-hang-protection"]),
        (
            ON_GAUDI + "strategy: {matrix: {a: [1, 2]}}\ncontainer: ${{ vars.IMAGE }}" + PYTEST,
            ["unresolved", "no-hang-protection"],
        ),
        ("uses: acme/infra/.github/workflows/job.yml@v1\nwith: {runner: linux.g5.nvidia.gpu}", ["unresolved"]),
    ],
    ids=range(10),
)
def test_what_is_said_of_a_job(tmp_path, job, expected):
    result = audited(tmp_path, job)
    assert (result.code, rules(result)) == (0, expected)


def test_a_comment_on_the_line_silences_a_rule(tmp_path):
    text = workflow(f"runs-on: gaudi2\ncontainer: {NEXT} # ci-matrix: ignore{PYTEST}").replace(
        "tests:", "tests: # ci-matrix: ignore[no-timeout]"
    )
    assert rules(audited(tmp_path, "", **{FILE: text})) == ["no-hang-protection"]


def test_annotations_and_no_colour(tmp_path):
    audited(tmp_path, ON_GAUDI + f"container: {NEXT}{PYTEST}")
    assert f"::error file={FILE},line=8,title=" in ci_matrix(tmp_path, "audit", "--format", "github").out
    assert "\x1b" not in ci_matrix(tmp_path, "audit", env={"NO_COLOR": "1"}).out


def test_no_workflow_is_could_not_tell_and_a_bad_one_does_not_hide_the_others(tmp_path):
    assert ci_matrix(tmp_path, "audit").code == 3
    result = audited(tmp_path, "runs-on: gaudi2" + PYTEST, **{".github/workflows/bad.yml": "a: ["})
    assert (result.code, rules(result)[:2]) == (2, ["bad-input", "no-timeout"])


def test_what_render_writes_has_no_finding(tmp_path):
    ci_matrix(project(tmp_path, runners={"x": runner("1.19.1")}), "render")
    assert "1 accelerator job in 2 workflows: 0 findings" in ci_matrix(tmp_path, "audit").out
