"""Finds the rule ids that a package can report, by reading its source and its data."""

import ast
import re
from collections import defaultdict

_IS_RULE = re.compile(r"(?i)(?:\w*_)?rule").fullmatch
_IS_ID = re.compile(r"[a-z][a-z0-9]*(?:-[a-z0-9]+)*").fullmatch


def ids_in_code(package):
    """The texts that are assigned to something called `rule`, or passed for a parameter of that name."""
    trees = [ast.parse(path.read_bytes()) for path in sorted(package.rglob("*.py"))]
    places, constants = defaultdict(set), {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            places[node.name].update(at for at, name in enumerate(_parameters(node)) if _IS_RULE(name))
        for target, value in _assignments(node):
            if target.isupper() and isinstance(value, ast.Constant):
                constants[target] = value
    given = []
    for node in (node for tree in trees for node in ast.walk(tree)):
        given += [value for target, value in _assignments(node) if _IS_RULE(target)]
        if isinstance(node, ast.Call):
            given += [argument for at, argument in enumerate(node.args) if at in places[_name(node.func)]]
            given += [keyword.value for keyword in node.keywords if _IS_RULE(keyword.arg or "")]
    return {text for value in given for text in _texts(value, constants) if _IS_ID(text)}


def ids_in_data(package):
    """The `rule` of each message and fault."""
    text = "".join(path.read_text() for path in package.rglob("*.json") if path.parent.name != "schemas")
    return set(re.findall(r'"rule": "([a-z0-9-]+)"', text))


def _name(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _parameters(node):
    if isinstance(node, ast.ClassDef):
        return [_name(line.target) for line in node.body if isinstance(line, ast.AnnAssign)]
    return [argument.arg for argument in node.args.args if argument.arg not in ("self", "cls")]


def _assignments(node):
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        for target in getattr(node, "targets", None) or [node.target]:
            is_unpacked = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            pairs = zip(target.elts, node.value.elts, strict=False) if is_unpacked else [(target, node.value)]
            yield from ((_name(name), value) for name, value in pairs)


def _texts(node, constants):
    node = constants.get(_name(node), node)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    choices = [node.body, node.orelse] if isinstance(node, ast.IfExp) else getattr(node, "values", ())
    for choice in choices if not isinstance(node, ast.JoinedStr | ast.Dict) else ():
        yield from _texts(choice, constants)
