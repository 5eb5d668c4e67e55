"""A training run's settings, by named keys only: a configuration can also hold an API key.

What is `auto` or missing stays out, and so is unknown. To record it as 1 would be a guess.
"""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any, Mapping

from ci_matrix.agent.record import Scalar
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text
from ci_matrix.vendors.reading import dig

ADDITIONS_VARIABLE = "CI_MATRIX_SETTINGS_FILE"

_LARGEST_FILE = 1_000_000
# Each setting's name, and where DeepSpeed and then torchtitan have it. The first that is there counts.
_NUMBERS = {
    "zero_stage": ("zero_optimization.stage",),
    "train_batch_size": ("train_batch_size", "training.global_batch_size"),
    "micro_batch_size": ("train_micro_batch_size_per_gpu", "training.local_batch_size", "training.batch_size"),
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "sequence_length": ("training.seq_len",),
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

_TOML_TABLE = re.compile(r"\[\[? *([^\]]{1,200}?) *\]\]? *(?:#.*)?")
_TOML_PAIR = re.compile(r"""([\w.-]{1,200}) *= *(?:"([^"]*)"|'([^']*)'|([\w+-]+)) *(?:#.*)?""")


def read_settings(configuration: str | None, additions: str | None) -> tuple[dict[str, Scalar], list[Problem]]:
    """From the configuration, and then from the JSON file in which a job adds what only its code knows."""
    settings: dict[str, Scalar] = {}
    problems: list[Problem] = []
    for path in filter(None, (configuration, additions if additions and Path(additions).exists() else None)):
        try:
            document = _document(Path(path))
        except BadInputError as error:
            problems += error.problems
            continue
        settings.update(settings_of(document))
        if path == additions:
            added, ignored = named_settings(document)
            settings.update(added)
            fix = f"use the names {', '.join(SETTING_NAMES)}"
            problems += (
                [Problem(f"{len(ignored)} of its keys or values are not settings", fix, path)] if ignored else []
            )
    return settings, problems


def settings_of(configuration: Mapping[str, Any]) -> dict[str, Scalar]:
    def first(paths: tuple[str, ...]) -> Any:
        return next((found for found in (dig(configuration, *p.split(".")) for p in paths) if found is not None), None)

    settings = {name: _checked(name, first(paths)) for name, paths in {**_NUMBERS, **_WORDS}.items()}
    for name, paths in _OFFLOAD_SWITCHES.items():
        if not settings[name] and isinstance(first(paths), bool):
            settings[name] = "cpu" if first(paths) else "none"
    settings["precision"] = settings["precision"] or _deepspeed_precision(configuration)
    settings["data_parallel_size"] = settings["data_parallel_size"] or _data_parallel_size(settings)
    return {name: value for name, value in settings.items() if value is not None}


def _checked(name: str, value: Any) -> Scalar:
    if name in _NUMBERS:  # torchtitan's -1 means "what is left"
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
    shard, replicate = settings["data_parallel_shard_size"], settings["data_parallel_replicate_size"]
    if shard and replicate:
        return int(shard * replicate)
    total, micro, steps = (
        settings[name] for name in ("train_batch_size", "micro_batch_size", "gradient_accumulation_steps")
    )
    return int(total // (micro * steps)) if total and micro and steps and total % (micro * steps) == 0 else None


def named_settings(document: Mapping[str, Any]) -> tuple[dict[str, Scalar], list[str]]:
    """Those that are given under their own names, and the keys that were passed over."""
    added: dict[str, Scalar] = {}
    ignored = []
    for key, value in document.items():
        short = _SHORT_NAMES.get(re.sub(r"_(?:size|degree)$", "", key.lower()))
        name = f"{short}_parallel_size" if short else key
        checked = _checked(name, value) if name in SETTING_NAMES else None
        if checked is not None:
            added[name] = checked
        elif value not in (None, "auto") and not settings_of({key: value}):
            ignored.append(key)
    return added, ignored


def _document(path: Path) -> dict[str, Any]:
    text = read_text(path, _LARGEST_FILE)
    if path.suffix.lower() == ".toml":
        return _toml_scalars(text)
    line = None
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        document, line = None, getattr(error, "lineno", None)
    if not isinstance(document, dict):
        raise BadInputError(
            Problem("it is not a JSON object", "give DeepSpeed's JSON or torchtitan's TOML", str(path), line)
        )
    return document


def _toml_scalars(text: str) -> dict[str, Any]:
    """Python 3.8 has no TOML parser, and the runner installs nothing. All named keys are one-line scalars."""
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
