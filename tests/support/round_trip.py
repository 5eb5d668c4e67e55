"""Compares a workflow with what `import` and `render --force` make of it, using none of their code."""

import re
import shutil
from collections import Counter

import yaml

from tests.support.cli import ci_matrix
from tests.support.tools import actionlint, github_parser

OWN_STEPS = {
    "Fetch ci-matrix",
    "Preflight",
    "Finish the run record",
    "Upload the run record and any evidence",
}
SHELLS = {
    "": "bash -e {0}",
    "bash": "bash --noprofile --norc -e -o pipefail {0}",
    "sh": "sh -e {0}",
    "python": "python {0}",
}


def losses(file, project):
    copy = project / ".github/workflows" / file.name
    copy.parent.mkdir(parents=True)
    shutil.copy(file, copy)
    before, complaints = copy.read_text(encoding="utf-8-sig"), _complaints(copy)
    for command in (["import", copy], ["render", "--force"], ["render", "--check"]):
        if (result := ci_matrix(project, *command)).code:
            return [f"{command[0]} exited {result.code}: {result.err}"]
    source, after = (project / "workflows" / file.name).read_text(encoding="utf-8-sig"), copy.read_text()
    lost = (
        []
        if re.sub(r"\n *accelerator: \{.*\}|, accelerator: \{.*?\}", "", source) == before
        else ["import changed the text"]
    )
    lost += [
        f"the comment {comment!r} is gone"
        for comment in set(re.findall(r"(?m)(?<!\S)#.*\S", before))
        if comment not in after
    ]
    old, new = (_loaded(text) for text in (before, after))
    for name, job in new["jobs"].items():
        _take_out_additions(job, old["jobs"].get(name, {}), old)
    lost += [f"{path} differs" for path in _differences(old, new, "")]
    return lost + [f"a new complaint: {complaint}" for complaint in _complaints(copy) - complaints]


class _Loader(yaml.SafeLoader):
    """Every scalar as text, with merge keys and without shared values."""


_Loader.yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}


def _loaded(text):
    return _unshared(yaml.load(text, _Loader))


def _unshared(value):
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return list(map(_unshared, value)) if isinstance(value, list) else value


def _complaints(file):
    said = (*actionlint(file), *github_parser(file))
    return Counter(re.sub(r"^\S+ |\d+", "", line) for line in said)


def _take_out_additions(job, original, workflow):
    if not any(step.get("id") == "ci-matrix" for step in job.get("steps", ())):
        return
    if "timeout-minutes" not in original and job["timeout-minutes"] == "360":
        del job["timeout-minutes"]
    job["steps"] = [step for step in job["steps"] if step.get("name") not in OWN_STEPS]
    _take_out_variables(job, original)
    for step, typed in zip(job["steps"], original["steps"], strict=False):
        _take_out_variables(step, typed)
        if "run" in typed and _shell(step, job, workflow) in _meant(_shell(typed, original, workflow)):
            _restore(step, typed, "shell")
    if _shell({}, job, workflow) in _meant(_shell({}, original, workflow)):
        _restore(job.get("defaults", {}).get("run", {}), original.get("defaults", {}).get("run", {}), "shell")
        if job.get("defaults") == {"run": {}}:
            _restore(job, original, "defaults")


def _shell(step, *owners):
    defaults = (owner.get("defaults", {}).get("run", {}).get("shell") for owner in owners)
    return next(filter(None, [step.get("shell"), *defaults]), "")


def _meant(shell):
    return [shell, f"nice -n 0 {SHELLS.get(shell, shell)}"]


def _restore(owner, original, key):
    owner.pop(key, None)
    owner.update({key: original[key]} if key in original else {})


def _take_out_variables(owner, original):
    if isinstance(owner.get("env"), dict):
        owner["env"] = {name: text for name, text in owner["env"].items() if not name.startswith("CI_MATRIX_")}
        if "env" not in original and not owner["env"]:
            del owner["env"]


def _differences(old, new, path):
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [path]
    return [found for key in {**old, **new} for found in _differences(old.get(key), new.get(key), f"{path}/{key}")]
