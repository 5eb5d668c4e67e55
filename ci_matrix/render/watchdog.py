"""The scheduled workflow that runs the watchdog."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Sequence
from string import Template

from ci_matrix.core.escape import one_line
from ci_matrix.project.model import Project
from ci_matrix.render.control import control_runs_on
from ci_matrix.render.pins import CHECKOUT, Pin, own_action, pin_of
from ci_matrix.render.yaml_text import write

_PATTERN_SIGNS = re.compile(r"[\\*?+\[\]!]")


class _Template(Template):
    delimiter = "%"


_WORKFLOW = _Template("""\
# GitHub disables this schedule too after 60 days without activity in a public repository. Sweeps warn before.
name: ci-matrix watchdog

%on
  schedule:
    - cron: %cron
  workflow_dispatch:
%after_nightlies
permissions: {}

jobs:
  sweep:
    name: Sweep
%only_nightlies\
%runs_on\
    timeout-minutes: 20
    concurrency:
      group: ci-matrix-watchdog
      cancel-in-progress: false
    permissions:
      actions: %actions
      checks: read # annotations say how a job ended
      contents: read # schedules and runner files
      issues: write # one issue per problem
      statuses: write # one commit status per marked job
    steps:
      - name: Check out this repository
        uses: %checkout
        with:
          persist-credentials: false
      - name: Mark hung, mismatched and missing nightlies
        uses: %action
        env: # both are optional
          CI_MATRIX_RUNNER_TOKEN: ${{ secrets.CI_MATRIX_RUNNER_TOKEN }}
          CI_MATRIX_SLACK_WEBHOOK: ${{ secrets.CI_MATRIX_SLACK_WEBHOOK }}
%inputs""")

_ON_WITH_WORKFLOW_RUN = """\
# workflow_run is safe here: the sweep checks out the default branch, and runs nothing from the other run.
on: # zizmor: ignore[dangerous-triggers]"""

# A nightly may also run on pull requests, which must not start a sweep.
_ONLY_NIGHTLIES = """\
    if: >-
      github.event_name != 'workflow_run'
      || github.event.workflow_run.event == 'schedule'
      || github.event.workflow_run.event == 'workflow_dispatch'
"""
_ALSO_DISPATCHED = "      || github.event.workflow_run.event == 'repository_dispatch'\n"


def watchdog_workflow(project: Project, watched: Sequence[str]) -> str:
    """`watched` are the names of the workflows after whose runs it sweeps at once."""
    settings, action = project.settings.watchdog, own_action(project)
    writes = ["cancel hung runs"] * settings.cancel + ["run lost jobs again"] * settings.retry
    # GitHub reads the names as patterns. One that no pattern can spell is left to the cron.
    names = sorted({name for name in watched if name and "${{" not in name and one_line(name) == name})
    items = "".join(f"      - {_quoted(_PATTERN_SIGNS.sub(_escape, name))}\n" for name in names)
    return _WORKFLOW.substitute(
        on=_ON_WITH_WORKFLOW_RUN if names else "on:",
        cron=_quoted(settings.cron),
        after_nightlies=f"  workflow_run:\n    types: [completed]\n    workflows:\n{items}" if names else "",
        only_nightlies=_ONLY_NIGHTLIES + _ALSO_DISPATCHED * bool(settings.include) if names else "",
        runs_on=textwrap.indent(write({"runs-on": control_runs_on(project)}), "    "),
        actions=f"write # to {' and '.join(writes)}" if writes else "read # runs, jobs, logs and run records",
        checkout=pin_of(project, CHECKOUT),
        action=Pin(_watchdog_action(action.uses), action.comment),
        inputs="        with:\n          cancel: true\n" if settings.cancel else "",
    )


def _watchdog_action(action: str) -> str:
    place, at, ref = (action, "", "") if action.startswith(".") else action.partition("@")
    return f"{place.rstrip('/')}/watchdog{at}{ref}"


def _escape(sign: re.Match[str]) -> str:
    return "\\" + sign[0]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
