"""JSON Schemas for editors, made from the classes that check the files. scripts/write-schemas saves them."""

from __future__ import annotations

from typing import Any

from pydantic import TypeAdapter

from ci_matrix.project.schema import AcceleratorKeys, RunnerKeys, Settings, StepKeys
from ci_matrix.records.record import SCHEMA, Record
from ci_matrix.vendors.registry import VENDORS

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def json_schemas() -> dict[str, dict[str, Any]]:
    """By file name."""
    runner = RunnerKeys.model_json_schema()
    runner["properties"]["kind"]["enum"] = [
        spelling for kind in VENDORS for spelling in (kind, kind.upper(), kind.title())
    ]
    runner["anyOf"] = [{"required": ["labels"]}, {"required": ["group"]}]
    record = TypeAdapter(Record).json_schema()
    record["properties"] = {"schema": {"const": SCHEMA}, **record["properties"]}
    schemas = {
        "settings": Settings.model_json_schema(),
        "runner": runner,
        "workflow": _workflow(),
        "record": {**record, "required": ["schema"]},
    }
    return {f"{name}.schema.json": {**_DIALECT, **schema} for name, schema in schemas.items()}


def _workflow() -> dict[str, Any]:
    """Only the keys that ci-matrix owns; GitHub's pass."""
    block = AcceleratorKeys.model_json_schema()
    definitions = block.pop("$defs")
    steps = {"type": "array", "items": {"$ref": "#/$defs/Step"}}
    step_keys = StepKeys.model_json_schema()["properties"]
    definitions["Step"] = {"type": "object", "properties": {**step_keys, "parallel": steps}}
    job = {
        "type": "object",
        "properties": {"accelerator": {"anyOf": [block, {"type": "null"}]}, "steps": steps},
    }
    jobs = {"type": "object", "additionalProperties": job}
    return {"title": "workflows/NAME.yml", "type": "object", "properties": {"jobs": jobs}, "$defs": definitions}
