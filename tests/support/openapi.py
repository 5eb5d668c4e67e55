"""GitHub's own description of its API: checks requests and replies, and fills in what a reply must hold."""

import json
import re
from functools import cache

import jsonschema

from tests.support.tools import OPENAPI

_BLANKS = {"integer": 1, "number": 1, "boolean": False, "array": []}
_FORMATS = {"date-time": "2020-01-01T00:00:00Z", "uri": "http://127.0.0.1/"}


@cache
def _description():
    return json.loads(OPENAPI.read_bytes())


def _resolve(node):
    while "$ref" in node:
        *_, section, name = node["$ref"].split("/")
        node = _description()["components"][section][name]
    return node


def _json_schema(node):
    """OpenAPI 3.0's dialect as plain JSON Schema."""
    if isinstance(node, list):
        return [_json_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = _resolve(node) if isinstance(node.get("$ref"), str) else node
    schema = {key: _json_schema(value) for key, value in node.items() if key not in ("example", "examples")}
    return {"anyOf": [{"type": "null"}, schema]} if node.get("nullable") is True else schema


def complete(name, value):
    """`value`, with a blank for each key that the named schema requires and it lacks."""
    return _completed({"$ref": f"#/components/schemas/{name}"}, value)


def _completed(schema, value):
    schema = _resolve(schema)
    if isinstance(value, list):
        return [_completed(schema.get("items", {}), item) for item in value]
    if not isinstance(value, dict):
        return value
    properties = schema.get("properties", {})
    blanks = {key: _blank(properties[key]) for key in schema.get("required", []) if key not in value}
    return blanks | {key: _completed(properties.get(key, {}), item) for key, item in value.items()}


def _blank(schema):
    schema = _resolve(schema)
    if schema.get("nullable"):
        return None
    if schema.get("type") == "object":
        return _completed(schema, {})
    if "enum" in schema:
        return schema["enum"][0]
    return _BLANKS.get(schema.get("type"), _FORMATS.get(schema.get("format"), ""))


def path_pattern(template):
    return re.compile(re.sub(r"\{(\w+)\}", lambda name: "(.+)" if name[1] == "path" else "([^/]+)", template))


@cache
def _validator(verb, template, status):
    """Of a reply, or with no status of a request. None where no JSON is described."""
    operation = _description()["paths"][template][verb.lower()]
    part = operation["responses"][str(status)] if status else operation.get("requestBody", {})
    schema = _resolve(part).get("content", {}).get("application/json", {}).get("schema")
    return schema and jsonschema.Draft4Validator(_json_schema(schema))


def violations(verb, template, query, body, status, reply):
    """How one exchange departs from the description."""
    operation = _description()["paths"][template][verb.lower()]
    known = {_resolve(parameter)["name"] for parameter in operation.get("parameters", [])}
    found = [f"no such parameter: {name}" for name in query if name not in known]
    if status < 400 and str(status) not in operation["responses"]:
        return [*found, f"no such status: {status}"]
    for part, value in ((None, body), (status, reply if status < 300 else None)):
        if value is not None and (validator := _validator(verb, template, part)):
            found += [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]
    return found
