"""What rendered workflows need of GitHub and its runners, which no file tells. `init` and `render` say it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ci_matrix.project.model import Project
from ci_matrix.render.changes import Change
from ci_matrix.render.pins import DEFAULT_PINS, own_action

OLDEST_RUNNER = "2.327.1"  # the first that the default pins accept, since they run on Node 24

RUNNER_NOTE = (
    f'Jobs need GitHub\'s runner {OLDEST_RUNNER} or later. On an older one they fail in "Set up job": '
    "update it, or use render's copy of the action with older `pins:`."
)


def access_note(action: str) -> str:
    """Says what a workflow needs in order to use an action of another repository."""
    repository = "/".join(action.partition("@")[0].split("/")[:2])
    return (
        f"If {repository} is private, grant access in its Settings > Actions > General. A public repository can never "
        'use it. Without access, every job fails in "Set up job": remove `action:`, and render keeps a copy here.'
    )


def notes_on_new_actions(project: Project, changes: Iterable[Change]) -> Iterator[str]:
    """Yields a note on each prerequisite of the actions that these changes are the first to bring into a workflow."""
    texts = [
        (change.old or "", change.new.decode()) for change in changes if change.new and not change.is_in_action_copy
    ]

    def is_brought(uses: str) -> bool:
        return any(uses in new and uses not in old for old, new in texts)

    place = own_action(project).uses.partition("@")[0]
    is_remote = not place.startswith(".") and is_brought(place)
    if is_remote or any(is_brought(pin.uses) for pin in DEFAULT_PINS.values()):
        yield RUNNER_NOTE
    if is_remote:
        yield access_note(place)
