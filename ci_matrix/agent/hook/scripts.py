"""The two scripts that the runner calls. They are sh, so that an earlier hook runs even where Python does not."""

from __future__ import annotations

from ci_matrix.agent.hook.env_file import earlier_variable, runners_variable
from ci_matrix.agent.hook.settings import FOLDER, LAUNCHER
from ci_matrix.agent.job import STOP_JOB

_SCRIPT = """\
#!/bin/sh
# Written by `ci-matrix hook install`. Run that again to change it, or `ci-matrix hook uninstall` to remove it.
set +e
folder=${{0%/*}}

# Only preflight's own decision fails the job. After `uninstall`, a runner that has not restarted still comes here.
run_ours() {{
  [ -e "$folder/{launcher}" ] || return 0
  /bin/sh "$folder/{launcher}" hook {event} "$folder" </dev/null
  case $? in
  0) ;;
  {stop}) return 1 ;;
  *) echo "ci-matrix: the runner's hook failed, so this job may not be checked or guarded. Tell the runner's owner." ;;
  esac
}}

# A hook that was set in the service's environment is hidden by `.env`, but Runner.Listener was started with it.
hook_of_the_service() {{
  listener=$(command -p sed -n 's/^PPid:[[:space:]]*//p' "/proc/$PPID/status")
  command -p tr '\\0' '\\n' <"/proc/$listener/environ" | command -p sed -n '\\,/{name}$,d; s/^{runners}=//p'
}} 2>/dev/null

# As the runner would have run it.
run_earlier() {{
  earlier=${{{earlier}-$(hook_of_the_service)}}
  case $earlier in
  '') ;;
  *.js) for node in "$folder"/../externals/node[0-9][0-9]/bin/node; do :; done && "$node" "$earlier" ;;
  *.ps1) pwsh -command ". '$earlier'" ;;
  *) if [ -n "${{BASH:-}}" ]; then "$BASH" --noprofile --norc -e -o pipefail "$earlier"; else sh -e "$earlier"; fi ;;
  esac
}}

{order}
"""
# The owner's hook may reset the devices before we look at them, and clear the temporary folder after we have read it.
_ORDER = {"started": "run_earlier && run_ours", "completed": "run_ours\nrun_earlier"}


def hook_script(event: str) -> bytes:
    return _SCRIPT.format(
        event=event,
        launcher=LAUNCHER,
        stop=STOP_JOB,
        name=f"{FOLDER}/job-{event}.sh",
        runners=runners_variable(event),
        earlier=earlier_variable(event),
        order=_ORDER[event],
    ).encode()
