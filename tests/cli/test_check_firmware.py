import pytest
import yaml

from tests.support.cli import ci_matrix, write_files
from tests.support.machines import GAUDI_IMAGE, gaudi, hl_list, hl_table, nvidia_csv, path_with
from tests.support.projects import project, runner, snapshot
from tests.support.sshd import free_port, sshd


def check(folder, *args, **options):
    result = ci_matrix(folder, "check-firmware", *args, "--format", "json", **options)
    return result.code, result.json["verdict"]


def test_from_the_runner_file_and_it_says_so(tmp_path):
    result = ci_matrix(project(tmp_path), "check-firmware", "runner-x", "--format", "json")
    versions, mismatch = result.json["findings"]
    assert result.code == 1 and "from its runner file" in versions["message"]
    assert (mismatch["runner"], mismatch["image"], mismatch["file"]) == (
        "runner-x",
        GAUDI_IMAGE.format("1.20.0"),
        "ci-matrix.yaml",
    )


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--image", "stable"], (0, "ok")),
        (["--software", "gaudi 1.19"], (0, "warn")),
        (["--software", "gaudi 1.19", "--strict"], (1, "warn")),
        (["--image", "acme/ci:main"], (0, "unknown")),
        (["--image", "cuda"], (1, "mismatch")),
        (["--image", "nxt"], (2, "unknown")),
        (["--software", "cdua 12"], (2, "unknown")),
    ],
)
def test_against_a_given_image(tmp_path, args, expected):
    assert check(project(tmp_path), "--all", *args) == expected


def test_no_versions_is_could_not_tell(tmp_path):
    assert check(project(tmp_path, runners={"a": "kind: gaudi\nlabels: [self-hosted, gaudi2]"}), "a") == (3, "unknown")


def test_a_kind_with_no_rules_is_a_note_as_it_is_elsewhere(tmp_path):
    folder = project(tmp_path, runners={"a": "kind: other\ndriver: '3.1'\nlabels: [self-hosted, tpu]"})
    result = ci_matrix(folder, "check-firmware", "a", "--software", "other 2.0", "--format", "json")
    assert [each["level"] for each in result.json["findings"] if each["rule"] == "no-rules"] == ["note"]


def test_a_misspelt_runner(tmp_path):
    assert "did you mean 'runner-x'" in ci_matrix(project(tmp_path), "check-firmware", "runer-x").err


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (hl_table("1.18.0"), (1, "mismatch")),
        (hl_table("1.19.1"), (1, "drift")),
        (hl_table("1.19.1", devices=7), (1, "runner-fault")),
        ("habanalabs driver is not loaded", (1, "runner-fault")),
        (nvidia_csv("550.120"), (1, "mismatch")),
        ("Habanalabs hl-smi/hlml version hl-1.20.0-fw-58.1.1.1", (3, "unknown")),
        ("", (3, "unknown")),
    ],
    ids=range(7),
)
def test_from_saved_output(tmp_path, output, expected):
    assert check(project(tmp_path), "runner-x", "--from", "-", stdin=output) == expected


def test_update_keeps_comments_order_and_line_ends(tmp_path):
    typed = '\ufeff# rack 4\r\ndriver: "1.18.0"  # by hand\r\nkind: gaudi\r\nlabels: [self-hosted, gaudi2]\r\n'
    write_files(project(tmp_path), {"runners/runner-x.yaml": typed.encode()})
    env = {"PATH": path_with(tmp_path, gaudi("1.19.1"))}
    assert check(tmp_path, "runner-x", "--probe", "--update", env=env) == (0, "ok")
    added = "model: HL-225\r\ndevices: 8\r\nfirmware: 1.19.1\r\n"
    assert (tmp_path / "runners/runner-x.yaml").read_bytes().decode() == typed.replace("1.18.0", "1.19.1") + added


def test_a_faulty_machine_is_not_recorded(tmp_path):
    before = snapshot(project(tmp_path))
    assert check(tmp_path, "runner-x", "--from", "-", "--update", stdin=hl_list("1.20.0", ["1.20.0", "1.18.0"]))[0] == 1
    assert snapshot(tmp_path) == before


def test_no_tool_here_is_could_not_tell(tmp_path):
    assert check(project(tmp_path), "runner-x", "--probe") == (3, "unknown")


@pytest.mark.system
def test_over_ssh_in_parallel(tmp_path):
    # Each probe answers only once the other has begun.
    meet = f"touch {tmp_path}/began.$$; until [ $(ls {tmp_path}/began.* | wc -l) -gt 1 ]; do sleep 0.1; done\n"
    with sshd(tmp_path, {"hl-smi": gaudi("1.19.1")["hl-smi"].replace("\n", f"\n{meet}", 1)}) as (destination, env):
        runners = {name: runner("1.19.1", more=f"ssh: {destination}") for name in "ab"}
        runners["gone"] = runner("1.19.1", more=f"ssh: ssh://127.0.0.1:{free_port()}")
        result = ci_matrix(
            project(tmp_path, runners=runners), "check-firmware", "--all", "--probe", "--format", "json", env=env
        )
    assert (result.code, [each["verdict"] for each in result.json["runners"]]) == (3, ["ok", "ok", "unknown"])
    assert "Connection refused" in result.out


@pytest.mark.system
def test_a_tool_that_hangs_over_ssh_is_a_fault(tmp_path):
    with sshd(tmp_path, {"hl-smi": "#!/bin/sh\nexec sleep 60\n"}) as (destination, env):
        project(tmp_path, runners={"a": runner(more=f"ssh: {destination}")})
        assert check(tmp_path, "a", "--probe", env={**env, "CI_MATRIX_PROBE_TIMEOUT": "4s"}) == (1, "runner-fault")


def test_like_runners_are_grouped(tmp_path):
    project(tmp_path, runners={f"r{number:02}": runner() for number in range(40)})
    out = ci_matrix(tmp_path, "check-firmware", "--all").out
    assert len(out.splitlines()) == 4 and "r00, r01, r02 and 37 more" in out


@pytest.mark.parametrize(("driver", "code"), [("1.18.0", 1), ("1.19.1", 0)])
def test_preflight_from_a_terminal(tmp_path, driver, code):
    env = {"PATH": path_with(tmp_path, gaudi(driver))}
    assert ci_matrix(tmp_path, "preflight", "--software", "gaudi 1.20.0", "--devices", "8", env=env).code == code


@pytest.mark.parametrize(
    ("text", "lacking"),
    [
        (hl_table("1.18.0"), "no firmware"),
        ("Firmware [SPI] Version : hl-gaudi2-1.18.0-fw-53", "no driver"),
        ("a", "no"),
    ],
)
def test_pasted_output_that_lacks_a_version_gets_the_command_that_gives_it(tmp_path, text, lacking):
    result = ci_matrix(project(tmp_path), "check-firmware", "runner-x", "--from", "-", "--format", "json", stdin=text)
    (said,) = (finding for finding in result.json["findings"] if "`hl-smi -L`" in finding["fix"])
    assert lacking in said["message"]


def test_a_name_that_is_cut_short_is_recorded_until_a_whole_one_comes(tmp_path):
    folder, recorded = project(tmp_path, runners={"a": "kind: cuda\nlabels: [gpu]"}), []
    for name in ("NVIDIA RTX PRO 6000 Blac...", "NVIDIA RTX PRO 6000 Blackwell", "NVIDIA RTX PRO 6000 Blac..."):
        ci_matrix(folder, "check-firmware", "a", "--from", "-", "--update", stdin=nvidia_csv("580.95.05", [name]))
        recorded.append(yaml.safe_load((folder / "runners/a.yaml").read_text())["model"].split()[-1])
    assert recorded == ["Blac...", "Blackwell", "Blackwell"]


def test_standard_input_over_the_limit_is_refused_like_a_file(tmp_path):
    result = ci_matrix(project(tmp_path), "check-firmware", "runner-x", "--from", "-", stdin=b" " * 16_000_001)
    assert result.code == 2 and "larger than the limit" in result.err
