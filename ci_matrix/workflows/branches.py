"""Every way in which a job's expressions can come out.

One assumption holds for the whole job, so a `runs-on` and an image that test the same input are never crossed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from ci_matrix.project.workflow import triggers_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.workflows.expressions import (
    ASSUMED,
    CHOICES,
    UNKNOWN,
    Contexts,
    Partial,
    evaluate,
    questions,
    sole_expression,
    substitute,
    to_text,
    value_of,
)

T = TypeVar("T", bound=Hashable)
Assumptions = Mapping[str, Any]

_MOST_READINGS = 100  # of one job's row; what is still open then stays unresolved
_TOLD_BY_THE_RUNNER = re.compile(r"\b(?:steps|runner|env)\.(?!.*cache-hit)")
_STATUS = {"always": "true", "success": "true", "failure": "false", "cancelled": "false"}  # while all is well


def branches(read: Callable[[Contexts], tuple[T, Iterable[str]]], contexts: Contexts) -> dict[T, Assumptions]:
    """Each result that `read` can give, with the assumptions that it depends on.

    `read` also returns the texts that matter to it and that it could not fill in.
    """
    budget = _MOST_READINGS

    def explore(assumed: Assumptions) -> dict[T, Assumptions]:
        nonlocal budget
        scope = _assuming(contexts, assumed)
        result, unresolved = read(scope)
        question = next((each for text in unresolved if "${{" in text for each in questions(text, scope)), None)
        if not question or len(question.answers) > budget:
            return {result: {}}
        budget -= len(question.answers)
        outcomes = [explore({**assumed, question.subject: answer}) for answer in question.answers]
        found: dict[T, Assumptions] = {}
        for answer, outcome in zip(question.answers, outcomes, strict=True):
            for each, needed in outcome.items():
                depends = any(each not in other for other in outcomes)
                found.setdefault(each, {question.subject: answer, **needed} if depends else needed)
        return found

    return explore({})


def text_branches(texts: Iterable[str], contexts: Contexts) -> list[Contexts]:
    """The contexts, with their assumptions, for each way in which these texts can be filled in."""
    undecided = [text for text in texts if any(questions(text, contexts))]
    found = branches(lambda each: (tuple(substitute(text, each) for text in undecided), undecided), contexts)
    return [_assuming(contexts, assumed) for assumed in found.values()]


def _assuming(contexts: Contexts, assumed: Assumptions) -> Contexts:
    return {**contexts, ASSUMED: {**contexts.get(ASSUMED, {}), **assumed}}


def doubt_of(assumptions: Assumptions, contexts: Contexts) -> str | None:
    """Why a branch may not be taken. Two assumptions may exclude each other, unless both are defaults."""
    every, choices = {**contexts.get(ASSUMED, {}), **assumptions}, contexts.get(CHOICES, {})
    if on_runner := next(filter(_TOLD_BY_THE_RUNNER.search, assumptions), None):
        return f"it depends on {on_runner}, which may differ from one runner to the next"
    if len(every) < 2 or all(name in choices and value == choices[name][0] for name, value in every.items()):
        return None
    return f"it takes values of {' and '.join(list(every)[:4])} that may never come together"


def condition_of(owner: Node) -> str | None:
    """The `if:` of a job or step, as an expression that gives true or false."""
    text = (owner.text_at("if") or "").strip()
    bare = re.sub(rf"\b({'|'.join(_STATUS)})\(\)", lambda call: _STATUS[call[1]], sole_expression(text) or text)
    return f"${{{{ !!({bare}) }}}}" if text else None


def holds(condition: str | None, contexts: Contexts) -> bool | None:
    """None where only the run can tell."""
    if condition is None:
        return True
    results = list(branches(lambda scope: (evaluate(condition[3:-2], scope), [condition]), contexts))
    return results[0] if len(results) == 1 and results[0] is not UNKNOWN else None


def input_defaults(declared: Node | None) -> dict[str, Any]:
    """Of the `inputs:` of a trigger or an action. One that must be given is UNKNOWN."""
    return {
        name: value_of(default, {})
        if (default := keys.get("default"))
        else (UNKNOWN if keys.text_at("required") == "true" else None)
        for name, (_, keys) in (declared.entries if declared else {}).items()
    }


def own_contexts(workflow: Node) -> Contexts:
    """Those of a run that no known workflow has called. An input with several possible values is left to branch."""
    triggers = triggers_of(workflow)
    trigger = "workflow_dispatch" if "workflow_dispatch" in triggers else "workflow_call"
    declared, inputs = workflow.get("on", trigger, "inputs"), {}
    choices: dict[str, Any] = {} if "workflow_call" in triggers or not triggers else {"github.event_name": triggers}
    for name, default in input_defaults(declared).items():
        assert declared
        is_callers = default is None and trigger == "workflow_call"
        values = _possible_values(workflow, name, UNKNOWN if is_callers else default, declared.entries[name][1])
        inputs[name] = values[0] if len(values) == 1 else UNKNOWN
        if len(values) > 1:
            choices[f"inputs.{name.lower()}"] = values
    return {**input_contexts(Partial(inputs) if set(triggers) == {"workflow_call"} else inputs), CHOICES: choices}


def input_contexts(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`github.event.inputs` has the same values, with booleans as text."""
    as_text = {name: to_text(value) if isinstance(value, bool) else value for name, value in inputs.items()}
    return {"inputs": inputs, "github": Partial(event=Partial(inputs=Partial(as_text)))}


def _possible_values(workflow: Node, name: str, default: Any, keys: Node) -> list[Any]:
    """The default comes first. A free text can also be whatever the workflow compares it with."""
    mention = rf"inputs\.{re.escape(name)} *"
    values = [] if default is UNKNOWN else [default]
    if keys.text_at("type") == "boolean":
        values = [to_text(default) == "true", to_text(default) != "true"]
    elif options := keys.items_at("options"):
        values = [*filter(None, values), *(option.text or "" for option in options)]
    elif values:
        values += re.findall(rf"{mention}[=!]= *'([^'\n]*)'", workflow.source.text)
    has_other_triggers = set(triggers_of(workflow)) - {"workflow_dispatch", "workflow_call"}
    if values and has_other_triggers and re.search(rf"{mention}\|\|", workflow.source.text):
        values.append(None)  # such a run has no inputs, and no defaults either
    return list({to_text(value): value for value in values}.values())
