"""Takes a runner out of service, and puts it back, by renaming its custom labels. GitHub holds all the state."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.github.model import RegisteredRunner
from ci_matrix.github.runners import Runners
from ci_matrix.project.schema import choose_from

PREFIX = "quarantined-"


def set_quarantine(repository: str | None, name: str, *, release: bool) -> str:
    """Quarantines or releases the runner that a person names, and returns a sentence that says what was done."""
    runners = Runners(repository)
    runner = _chosen(runners, name, release)
    if not runner.custom_labels and not release:
        cause = f"{runner.name} has only GitHub's default labels, which cannot be removed"
        raise BadInputError(Problem(cause, "stop its service, or give it a custom label that its jobs ask for"))
    labels = released_labels(runner) if release else quarantined_labels(runner)
    if labels == runner.custom_labels:
        return f"{runner.name} is {'not' if release else 'already'} in quarantine; nothing was changed."
    runners.relabel(runner, labels)
    if release:
        return f"{runner.name} is back in service, with the labels {', '.join(labels)}."
    return (
        f"{runner.name} is in quarantine, with the labels {', '.join(labels)}. A job that it has will go on, and "
        "jobs that ask only for default labels can still reach it. Undo this with --release."
    )


def _chosen(runners: Runners, name: str, release: bool) -> RegisteredRunner:
    """Returns the one runner that a person means by a name, or by an id."""
    by_id = [each for each in runners.all if str(each.id) == name]
    is_a_name = any(each.name == name for each in runners.all)
    found = by_id if by_id and not is_a_name else runners.named(name)
    runners.require_answers()  # the other list may hold another of that name
    if not found:
        names = [each.name for each in runners.all]
        fix = choose_from(name, names) if names else "name the repository that it serves, with --repo"
        cause = f"neither {runners.github.name} nor its organisation has a runner named {name!r}"
        raise BadInputError(Problem(cause, fix))
    if release:
        found = list(filter(is_quarantined, found)) or found[:1]
    if len(found) > 1:
        owners = {False: "the repository's", True: "the organisation's"}
        listed = " and ".join(f"{owners[each.is_organisations]} {each.name} has the id {each.id}" for each in found)
        raise BadInputError(
            Problem(f"{name!r} fits several runners: {listed}", "give the id or the name that only one has")
        )
    return found[0]


def quarantined_labels(runner: RegisteredRunner) -> list[str]:
    return _distinct([label if _is_renamed(label) else PREFIX + label for label in runner.custom_labels])


def released_labels(runner: RegisteredRunner) -> list[str]:
    return _distinct([label[len(PREFIX) :] if _is_renamed(label) else label for label in runner.custom_labels])


def is_quarantined(runner: RegisteredRunner) -> bool:
    return any(map(_is_renamed, runner.custom_labels))


def doubt_of_identity(found: Sequence[RegisteredRunner], runner_id: int | None) -> str:
    """Says why the runners `found` by a job's runner's name and id are not surely the one that it ran on, if so."""
    if not found:
        return "GitHub no longer lists it, under the name and the id that it had in the job"
    if not runner_id:
        return "its job does not give its id, and another runner may have its name"
    return "the repository and its organisation each have a runner of its name and id" if len(found) > 1 else ""


def reason_to_spare(
    runner: RegisteredRunner, stand_ins: Sequence[RegisteredRunner], faulty: Collection[str], asked: Sequence[str]
) -> str:
    """Says why the watchdog must leave a faulty runner in service, if it must. `asked` are its failed job's labels.

    A job that fails at once tells more than one that waits a day for a runner that does not exist.
    """
    healthy = [other for other in stand_ins if other.name.lower() not in faulty]
    if not {label.lower() for label in runner.custom_labels} & {label.lower() for label in asked}:
        return "its job asks for no custom label of it, so renaming them would not keep the job away"
    for labels in (*([label] for label in runner.custom_labels if not _is_renamed(label)), asked):
        if not any(other.serves(labels) for other in healthy):
            among = "of its group" if runner.is_organisations else "that this repository may use"
            return f"no other healthy runner {among} is online with {' and '.join(labels)}"
    return ""


def _is_renamed(label: str) -> bool:
    return label.lower().startswith(PREFIX) and len(label) > len(PREFIX)


def _distinct(labels: Sequence[str]) -> list[str]:
    return list({label.lower(): label for label in labels}.values())
