"""Writes the scheduled workflow that runs the watchdog."""

from __future__ import annotations

import json
import re
import textwrap
from string import Template

from ci_matrix.core.escape import one_line
from ci_matrix.project.model import Project
from ci_matrix.project.workflow_syntax import is_computed
from ci_matrix.render.actions import CHECKOUT, pin_of, watchdog_action
from ci_matrix.render.output import output_path
from ci_matrix.render.placement import control_runs_on
from ci_matrix.render.yaml_text import write


class _Template(Template):
    delimiter = "%"  # the workflow needs `$` for itself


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


def watchdog_workflow(project: Project) -> str:
    """Returns the workflow's text. It sweeps on its cron, and at once after each run of a watched workflow."""
    settings, names = project.settings.watchdog, _watched_names(project)
    reasons_to_write = {"cancel hung runs": settings.cancel, "run lost jobs again": settings.retry}
    writes = " and ".join(reason for reason, is_on in reasons_to_write.items() if is_on)
    on, after_nightlies, only_nightlies = "on:", "", ""
    if names:
        # GitHub reads the names as patterns.
        items = "".join(f"      - {_quoted(_as_pattern(name))}\n" for name in names)
        on, after_nightlies = _ON_WITH_WORKFLOW_RUN, f"  workflow_run:\n    types: [completed]\n    workflows:\n{items}"
        only_nightlies = _ONLY_NIGHTLIES + (_ALSO_DISPATCHED if settings.include else "")
    return _WORKFLOW.substitute(
        on=on,
        cron=_quoted(settings.cron),
        after_nightlies=after_nightlies,
        only_nightlies=only_nightlies,
        runs_on=textwrap.indent(write({"runs-on": control_runs_on(project)}), "    "),
        actions=f"write # to {writes}" if writes else "read # runs, jobs, logs and run records",
        checkout=pin_of(project, CHECKOUT),
        action=watchdog_action(project),
        inputs="        with:\n          cancel: true\n" if settings.cancel else "",
    )


def _watched_names(project: Project) -> list[str]:
    """Returns the names of the scheduled and included workflows. One that no pattern can spell is left to the cron."""
    settings, names = project.settings.watchdog, set()
    for workflow in project.workflows:
        path = output_path(project, workflow)
        if settings.includes(path) or ("schedule" in workflow.triggers and not settings.excludes(path)):
            names.add(workflow.node.text_at("name") or path)
    return sorted(name for name in names if not is_computed(name) and one_line(name) == name)


def _as_pattern(name: str) -> str:
    return re.sub(r"[\\*?+\[\]!]", r"\\\g<0>", name)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
