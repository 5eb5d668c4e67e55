"""Each parser that the project wrote, with a sample, and the pieces from which its worst input is made."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ci_matrix.agent.guard.progress import Progress
from ci_matrix.agent.guard.stacks import parse_faulthandler
from ci_matrix.agent.profiling.compile_logs import diff_passes
from ci_matrix.agent.profiling.metrics import Metrics
from ci_matrix.agent.profiling.settings import read_settings
from ci_matrix.agent.record import dump_record, read_record
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.durations import parse_duration
from ci_matrix.core.errors import BadInputError
from ci_matrix.diagnosis.logs.first_cause import judge_log
from ci_matrix.project.dockerfile import base_image
from ci_matrix.project.yaml_nodes import parse_yaml
from ci_matrix.render.importing import read_job_list
from ci_matrix.vendors.cuda.compatibility import judge_requirements
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import parse_output, parse_software, software_of_image
from ci_matrix.workflows.expressions import substitute
from ci_matrix.workflows.scripts.environments import lasting_installs
from ci_matrix.workflows.scripts.reader import ScriptReader
from ci_matrix.workflows.scripts.syntax import parse_script
from tests.support.machines import GAUDI_IMAGE, amd_static, hl_list, hl_table, nvidia_csv
from tests.support.records import night


class Parser(NamedTuple):
    parse: Callable
    sample: str
    pieces: tuple
    errors: tuple = ()


def _from_file(name, read):
    def parse(text):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_text(text, errors="replace")
            return read(Path(folder, name))

    return parse


def _tool(kind, sample, *pieces):
    return Parser(
        lambda text: parse_output(text, kind), sample, (" ", "\n", "|", "1.", "9", ", ", "[", "{", "{\n", *pieces)
    )


_DUMP = 'V] {"artifact": {"name": "%s_a"}}\n\t%s\n'


def _script(text):
    parse_script.cache_clear()
    reader = ScriptReader({}.get)
    reader.read(text, {})
    return [*reader.containers, *lasting_installs(reader.installs, None)]


def _installed_with(name, script):
    """Returns a parser of the file that this script's installer reads."""

    def parse(text):
        reader = ScriptReader({name: text}.get)
        reader.read(script, {})
        return lasting_installs(reader.installs, None)

    return parse


PARSERS = {
    "hl-smi": _tool(
        "gaudi",
        hl_table("1.18.0", 2) + hl_list("1.18.0", ["1.18.0"] * 2),
        "[SPI]",
        "hl-gaudi-",
        "[0] AIP\n",
        "HL-225, ",
    ),
    "nvidia-smi": _tool(
        "cuda",
        nvidia_csv("550.120"),
        *("NVRM version: ", '<gpu id="1">', "GPU 0: a", "name, name\n", "NVIDIA a, ", "GPU 0: a (UUID\n  MIG a\n"),
        "| 0 a On | 0000:1 | 0 |\n",
    ),
    "amd-smi": _tool(
        "rocm", amd_static("6.14.14"), '{"gpu_data": 1}\n', '{"card0": {"Card series": []}}\n', "amdgpu/6.1"
    ),
    "xpu-smi": _tool(
        "xpu", '{"device_list": [{"device_id": 0, "device_name": "a"}]}', '"device_list": [', "| 0 | Device Name:\n"
    ),
    "image name": Parser(
        software_of_image.__wrapped__, GAUDI_IMAGE.format("1.20.0"), ("cuda", "cu12", "/", "1.", "rocm-")
    ),
    "software": Parser(parse_software, "cuda 12.4", (" ", "1", "."), (ValueError,)),
    "Dockerfile": Parser(
        base_image, "ARG A=b\nFROM a:$A", ("ARG A=$A$A\n", "${", "\\\n", "<<A\n", "'", "FROM ", "${{")
    ),
    "requirement": Parser(
        lambda text: judge_requirements({"NVIDIA_REQUIRE_CUDA": text}, Host("cuda", driver="535.54")),
        "cuda>=12.4",
        (" ", ",", "cuda>=13 ", "1.", "brand=a "),
    ),
    "duration": Parser(parse_duration, "1h30m", ("1", ".", "1s", " "), (ValueError,)),
    "expression": Parser(
        lambda text: substitute(text, {"a": {"b": 1}}),
        "${{ a.b && format('{0}', 1) }}",
        ("${{", "}}", "'", "(", "a.", "1e999", "!", "fromJSON('[')"),
    ),
    "script": Parser(
        _script,
        "docker run -v a a/b",
        ("docker run ", '"', "$(", "${{", "<<A\n", "<<A\nA\n", "A=$A$A\n", "$A ", "\\", "docker build ", "<<A "),
    ),
    "install": Parser(
        _script,
        "pip install torch==2.6.0 -i https://a/whl/cu124",
        ("pip install torch\n", "torch ", "-i a ", "if a; then ", "A=(", "${A:-", "sh -c '", "cd a\n", "case a in "),
    ),
    "conda install": Parser(_script, "conda install pytorch-cuda=12.4 ", ("$A ", "cuda-toolkit=12.4 ", "-f a ")),
    "control flow": Parser(
        _script,
        "f() { for v in 2.6.0; do pip install torch==$v; done; }; f",
        ("a | ", "a && ", ")", "a && exit 0\n", "a || V=$V.\n", "echo a >> b\n", "cp a b\n", "a\\\n", "[ a ] && "),
    ),
    "requirements": Parser(
        _installed_with("a.txt", "pip install -r a.txt"),
        "torch==2.6.0; os_name == 'posix'\n",
        ("(", " ", "torch<2.9\n", "-r a.txt\n", "-f a\n", "\\\n", "#"),
    ),
    "pip.conf": Parser(
        _installed_with("a.conf", "PIP_CONFIG_FILE=a.conf pip install torch"),
        "[global]\nindex-url = https://a/whl/cu124\n",
        ("[", " ", "a\n", "  a\n"),
    ),
    "uv.toml": Parser(
        _installed_with("uv.toml", "uv pip install torch"),
        'index-url = "https://a/whl/cu124"\n',
        ("a.", "a = [", "a = {", '[[index]]\nurl = "a"\n', '"'),
    ),
    "YAML": Parser(
        lambda text: parse_yaml(text, "a"),
        "a: &a [b]\nc: *a\n",
        ("[", "- ", "? ", "*a ", "<<: ", "#", "'", "!a "),
        (BadInputError,),
    ),
    "job list": Parser(
        lambda text: read_job_list(text, "a"),
        '[[jobs]]\nname = "a"\ncommand = "b"\n',
        ("[", "a.", "\n", '"', "[[jobs]]\n", "env = 1\n"),
        (BadInputError,),
    ),
    "settings": Parser(
        _from_file("a.toml", lambda path: read_settings(str(path), None)[0]),
        "[training]\nseq_len = 1\n",
        ("[", " ", '"""', "a.", "a = 9", "training.seq_len.a = 1\n"),
    ),
    "Hjson settings": Parser(
        _from_file("a.json", lambda path: read_settings(str(path), None)[0]),
        "{ // why\n zero_optimization: {stage: 3},\n}",
        ("[", " ", "'''", '"', "/*", "a: 1", "a:\n", "\\"),
    ),
    "job log": Parser(
        lambda text: judge_log([text.encode(errors="replace")]),
        "No devices were found\n",
        ("##[group]Run ", "##[error]", " ", "1 passed in 1s", "Free memory on device ", "\n"),
    ),
    "progress": Parser(
        lambda text: Progress().read(1, [text]), "step 1\n", ("1", "1 ", "1.", "a", "\r", "mem ", "1:", " ")
    ),
    "redaction": Parser(
        Redactor({}),
        "token=abcdefgh",
        ("://a:", "eyJ", "token=", "-----BEGIN PRIVATE KEY-----", " --", "Bearer ", " ", "eyJaaaaaaaa."),
    ),
    "step line": Parser(
        lambda text: Metrics().read(text),
        "step: 1  loss: 2.0",
        ("step: 1 loss: ", "1,", "a: ", "\n", "step: nan ", "step: inf "),
    ),
    "stack dump": Parser(
        lambda text: parse_faulthandler(1, text),
        'Fatal Python error: Aborted\nThread 0x1\n  File "a", line 1 in b',
        ("Thread 0x\n", '  File "', "9"),
    ),
    "compile log": Parser(
        _from_file("a.log", lambda path: diff_passes(path, path.parent)),
        _DUMP % ("before", "a") + _DUMP % ("after", "b"),
        ("\t", "\n", '"before_', "[", _DUMP % ("before", "a")),
    ),
    "record": Parser(
        lambda text: read_record(text.encode(errors="replace")),
        dump_record(night(1)).decode(),
        ("[", '"', "9", "NaN", "\\ud800"),
        (BadInputError,),
    ),
}
