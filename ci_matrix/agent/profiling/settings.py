"""Reads a training run's settings, by named keys only, since a configuration can also hold an API key.

What is `auto` or missing stays out, and so is unknown. To record it as 1 would be a guess.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
from pathlib import Path
from typing import Any, Mapping

from ci_matrix.agent.record import Scalar
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text
from ci_matrix.vendors.tool_output import dig

ADDITIONS_VARIABLE = "CI_MATRIX_SETTINGS_FILE"
# By these a command names its file.
CONFIGURATION_FLAGS = ("deepspeed_config", "deepspeed_config_file", "ds_config", "deepspeed", "job.config_file")

_LARGEST_FILE = 1_000_000
# Each setting's name, and where DeepSpeed and then torchtitan have it. The first that is there counts.
_NUMBERS = {
    "zero_stage": ("zero_optimization.stage",),
    "train_batch_size": ("train_batch_size", "training.global_batch_size"),
    "micro_batch_size": ("train_micro_batch_size_per_gpu", "training.local_batch_size", "training.batch_size"),
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "sequence_length": ("training.seq_len",),
    "world_size": ("world_size",),
    "data_parallel_size": ("data_parallel_size",),
    "data_parallel_shard_size": ("parallelism.data_parallel_shard_degree", "training.data_parallel_shard_degree"),
    "data_parallel_replicate_size": (
        "parallelism.data_parallel_replicate_degree",
        "training.data_parallel_replicate_degree",
    ),
    "tensor_parallel_size": (
        "tensor_parallel.autotp_size",
        "tensor_parallel.tp_size",
        "tensor_parallel.tp.tp_size",
        "parallelism.tensor_parallel_degree",
        "training.tensor_parallel_degree",
    ),
    "pipeline_parallel_size": (
        "pipeline.stages",
        "parallelism.pipeline_parallel_degree",
        "experimental.pipeline_parallel_degree",
    ),
    "sequence_parallel_size": ("sequence_parallel_size",),
    "context_parallel_size": ("parallelism.context_parallel_degree", "experimental.context_parallel_degree"),
    "expert_parallel_size": ("expert_parallel.autoep_size", "parallelism.expert_parallel_degree"),
}
_WORDS = {
    "offload_optimizer": ("zero_optimization.offload_optimizer.device",),
    "offload_param": ("zero_optimization.offload_param.device",),
    "precision": ("training.mixed_precision_param", "training.dtype"),
}
SETTING_NAMES = (*_NUMBERS, *_WORDS)
_OFFLOAD_SWITCHES = {
    "offload_optimizer": ("zero_optimization.cpu_offload", "training.enable_cpu_offload"),
    "offload_param": (
        "zero_optimization.cpu_offload_params",
        "zero_optimization.cpu_offload_param",
        "training.enable_cpu_offload",
    ),
}
_PRECISION_SECTIONS = {"fp16": "fp16", "bf16": "bf16", "bfloat16": "bf16", "amp": "amp", "torch_autocast": "autocast"}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# Only words that are known to be no secret.
_WORD = re.compile(r"cpu|nvme|none|amp|autocast|(?:bf|fp|tf|int|b?float|mxfp|nvfp)\d{1,2}(?:_e\dm\d\w{0,4})?")
_SHORT_NAMES = {"dp": "data", "tp": "tensor", "pp": "pipeline", "sp": "sequence", "cp": "context", "ep": "expert"}
_MODEL_PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size", "sequence_parallel_size", "context_parallel_size")
# Megatron's and Transformers' flags. One such as --train_batch_size is not here, as it means what its script likes.
_FLAG_NAMES = {
    "global_batch_size": "train_batch_size",
    "micro_batch_size": "micro_batch_size",
    "per_device_train_batch_size": "micro_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "seq_length": "sequence_length",
    "tensor_model_parallel_size": "tensor_parallel_size",
    "model_parallel_size": "tensor_parallel_size",
    "pipeline_model_parallel_size": "pipeline_parallel_size",
    "pipe_parallel_size": "pipeline_parallel_size",
    "ds_sequence_parallel_size": "sequence_parallel_size",
    "expert_model_parallel_size": "expert_parallel_size",
}

_DEEPEST = 64
_GAP = re.compile(r"\s+|(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_BARE_KEY = re.compile(r"[^\s,:\[\]{}]+")
_STRING = re.compile(r"""'''(.*?)'''|"((?:[^"\\\n]|\\.)*)"|'(?!'')((?:[^'\\\n]|\\.)*)'""", re.DOTALL)
# A literal counts only where nothing else follows it; `3 times` is a string, which runs to the end of its line.
_LITERAL = re.compile(
    r"(true|false|null|-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)[ \t]*(?=[\n,\]}#]|/[/*]|\Z)"
)
_BARE_STRING = re.compile(r"""[^\s,:\[\]{}"'][^\n]*""")
_TOML_TABLE = re.compile(r"\[\[? *([^\]]{1,200}?) *\]\]? *(?:#.*)?")
_TOML_PAIR = re.compile(r"""([\w.-]{1,200}) *= *(?:"([^"]*)"|'([^']*)'|([\w+-]+)) *(?:#.*)?""")


def read_settings(
    configuration: str | None, additions: str | None, launched: Mapping[str, Scalar] | None = None
) -> tuple[dict[str, Scalar], list[Problem]]:
    """Returns a run's settings, and the problems met in reading them.

    What was seen at the launch wins over the configuration, and the job's own additions win over both.
    The data-parallel size is derived last, so that it follows all three.
    """
    problems: list[Problem] = []
    settings = {**_settings_of(_read(configuration, problems)), **(launched or {})}
    document = _read(additions if additions and Path(additions).exists() else None, problems)
    added, ignored = named_settings(document)
    settings.update({**_known(_settings_of(document)), **added})
    if ignored:
        fix = f"use the names {', '.join(SETTING_NAMES)}"
        problems.append(Problem(f"{len(ignored)} of its keys or values are not settings", fix, additions))
    return _known({**settings, "data_parallel_size": _data_parallel_size(settings)}), problems


def launch_settings(
    configuration: Path | None,
    flags: Mapping[str, str],
    mesh: Mapping[str, int],
    world_size: int | None,
    shown_as: str | None = None,
) -> tuple[dict[str, Scalar], list[Problem]]:
    """Returns what a launch shows: the file that it names, its flags, its device mesh and its number of ranks.

    `shown_as` stands for the file's name in messages.
    """
    problems: list[Problem] = []
    overrides: dict[str, Any] = {}
    named: dict[str, Any] = {}
    for flag, value in flags.items():
        section, _, key = flag.partition(".")
        if key:  # torchtitan's flags are its file's keys
            overrides.setdefault(section, {})[key] = value
        elif flag in _FLAG_NAMES or flag.endswith("_parallel_size"):
            named[_FLAG_NAMES.get(flag, flag)] = value
        elif flag in ("bf16", "fp16") and value.lower() in ("", "true"):
            named["precision"] = flag
    stated = named_settings({**named, **mesh, "world_size": world_size})[0]
    from_file = _settings_of(_read(configuration, problems, shown_as))
    return {**from_file, **_known(_settings_of(overrides)), **stated}, problems


def _settings_of(configuration: Mapping[str, Any]) -> dict[str, Scalar]:
    """Returns what a configuration states. A split of the model whose size is left to the code is None."""

    def first(paths: tuple[str, ...]) -> Any:
        return next((found for found in (dig(configuration, *p.split(".")) for p in paths) if found is not None), None)

    settings = {name: _checked(name, first(paths)) for name, paths in {**_NUMBERS, **_WORDS}.items()}
    for name, paths in _OFFLOAD_SWITCHES.items():
        if not settings[name] and isinstance(first(paths), bool):
            settings[name] = "cpu" if first(paths) else "none"
    settings["precision"] = settings["precision"] or _deepspeed_precision(configuration)
    left_to_code = [name for name in _MODEL_PARALLEL if isinstance(first(_NUMBERS[name]), str)]
    return {**dict.fromkeys(left_to_code), **_known(settings)}


def _known(settings: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {name: value for name, value in settings.items() if value is not None}


def _checked(name: str, value: Any) -> Scalar:
    """Returns a setting's value in its usual form, or None if it is not a count or a known word."""
    if name in _NUMBERS:  # torchtitan's -1 means "what is left"
        value = int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value
        is_count = type(value) in (int, float) and (0 if name == "zero_stage" else 1) <= value < 2**53
        return int(value) if is_count and value == int(value) else None
    word = value.lower().replace("torch.", "") if isinstance(value, str) else ""
    return _DTYPES.get(word, word) if _WORD.fullmatch(word) else None


def _deepspeed_precision(configuration: Mapping[str, Any]) -> Scalar:
    switches = {name: dig(configuration, name, "enabled") for name in _PRECISION_SECTIONS}
    enabled = next((name for name, switch in switches.items() if switch is True), None)
    if enabled == "torch_autocast":
        return _checked("precision", dig(configuration, enabled, "dtype")) or "autocast"
    if enabled:
        return _PRECISION_SECTIONS[enabled]
    given = [switch for switch in switches.values() if switch is not None]
    return "fp32" if len(given) > 1 and not any(given) else None


def _data_parallel_size(settings: Mapping[str, Any]) -> int | None:
    """Returns a stated size, else the batch sizes' quotient if the ranks allow it, else the ranks for each model."""

    def quotient(whole: int | None, *parts: int | None) -> int | None:
        part = math.prod(each or 0 for each in parts)
        return whole // part if whole and part and whole % part == 0 else None

    get = settings.get
    sharded = (get("data_parallel_shard_size") or 0) * (get("data_parallel_replicate_size") or 0)
    by_batch = quotient(get("train_batch_size"), get("micro_batch_size"), get("gradient_accumulation_steps"))
    by_ranks = quotient(get("world_size"), *(get(name, 1) for name in _MODEL_PARALLEL))
    if by_batch and by_ranks and by_ranks % by_batch:  # the code has overridden the file's batch sizes
        by_batch = None
    elif by_ranks and (get("train_batch_size") or by_ranks) % by_ranks:  # so the code must split the model too
        by_ranks = None
    return get("data_parallel_size") or sharded or by_batch or by_ranks


def named_settings(document: Mapping[str, Any]) -> tuple[dict[str, Scalar], list[str]]:
    """Returns the settings that are given under their own names, and the keys that were passed over."""
    added: dict[str, Scalar] = {}
    ignored = []
    for key, value in document.items():
        short = _SHORT_NAMES.get(re.sub(r"_(?:size|degree)$", "", key.lower()))
        name = f"{short}_parallel_size" if short else key
        checked = _checked(name, value) if name in SETTING_NAMES else None
        if checked is not None:
            added[name] = checked
        elif value not in (None, "auto") and not _known(_settings_of({key: value})):
            ignored.append(key)
    return added, ignored


# --- The files' formats. The runner installs nothing, and Python 3.8 has a parser for neither. ---


def _read(path: Path | str | None, problems: list[Problem], name: str | None = None) -> dict[str, Any]:
    """Returns a file's content. One that cannot be read counts as empty, and adds to `problems`."""
    if not path:
        return {}
    name = name or str(path)
    try:
        text = read_text(Path(path), _LARGEST_FILE, name)
        return _toml_scalars(text) if Path(path).suffix.lower() == ".toml" else parse_hjson(text)
    except BadInputError as error:
        problems.extend(error.problems)
    except json.JSONDecodeError as error:
        cause = f"it is not a JSON or Hjson object: {error.msg}"
        problems.append(Problem(cause, "give DeepSpeed's JSON or torchtitan's TOML", name, error.lineno))
    return {}


def _toml_scalars(text: str) -> dict[str, Any]:
    """Returns the one-line scalars in the tables of a TOML file, among which are all the named keys."""
    document: dict[str, Any] = {}
    table = ""
    for line in map(str.strip, re.sub(r'(?s)""".*?(?:"""|\Z)|\'\'\'.*?(?:\'\'\'|\Z)', "[]", text).splitlines()):
        heading, pair = _TOML_TABLE.fullmatch(line[:500]), _TOML_PAIR.fullmatch(line[:500].replace("\t", " "))
        if heading:
            table = heading[1]
        elif pair:
            section, _, key = f"{table}.{pair[1]}".lstrip(".").rpartition(".")
            value: Any = pair[2] or pair[3]
            with contextlib.suppress(ValueError):
                value = json.loads(pair[4].replace("_", "").lstrip("+")) if pair[4] else value
            if section:
                document.setdefault(section, {})[key] = value
    return document


def parse_hjson(text: str) -> dict[str, Any]:
    """Returns the object in an Hjson text, as DeepSpeed reads its configuration.

    Hjson is JSON in which comments, quotes, commas and the outer braces are optional.
    It raises json.JSONDecodeError, which has the line.
    """
    reader = _HjsonReader(text)
    document = reader.members("}" if reader.take("{") else "", 0)
    if reader.peek():
        raise reader.error("there is more text after the closing }")
    return document


class _HjsonReader:
    """Reads an Hjson text from left to right."""

    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def peek(self) -> str:
        """Returns the next character that is no space or comment, or nothing at the end."""
        while self._match(_GAP):
            pass
        return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        """Moves past this character if it is the next, and says whether it was."""
        is_there = self.peek() == character
        if is_there:
            self._position += len(character)
        return is_there

    def members(self, closing: str, depth: int) -> dict[str, Any]:
        members = {}
        while not self.take(closing):
            key = self._match(_STRING) or self._match(_BARE_KEY)
            if not key or not self.take(":"):
                raise self.error("a key and a colon were expected" if self.peek() or key else "a } is missing")
            members[_unquoted(key) if key.re is _STRING else key[0]] = self._value(depth + 1)
            self.take(",")
        return members

    def error(self, cause: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(cause, self._text, self._position)

    def _value(self, depth: int) -> Any:
        if depth > _DEEPEST:
            raise self.error(f"it is nested more than {_DEEPEST} levels deep")
        if self.take("{"):
            return self.members("}", depth)
        if self.take("["):
            items = []
            while not self.take("]"):
                items.append(self._value(depth + 1))
                self.take(",")
            return items
        found = self._match(_STRING) or self._match(_LITERAL) or self._match(_BARE_STRING)
        if not found:
            raise self.error("a value was expected")
        if found.re is _LITERAL:
            return json.loads(found[1])
        return _unquoted(found) if found.re is _STRING else found[0].strip()

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._position)
        if found:
            self._position = found.end()
        return found


def _unquoted(string: re.Match[str]) -> str:
    """Returns a string's text. Escapes are left as they are, since no key or word that is recorded has one."""
    return "".join(filter(None, string.groups()))
