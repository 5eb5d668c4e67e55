"""What `guard-steps: all` adds to a step that does nothing, beside the same step in the bare shell."""

import shutil
import tempfile
import uuid
from pathlib import Path

from measuring import CHECKOUT, best, figure, finish, run

from tests.support.action import Job
from tests.support.machines import GAUDI_IMAGE, gaudi


def new_script(folder):
    script = folder / "temp" / f"{uuid.uuid4()}.sh"
    script.write_text("true")
    return script


def measure(where, folder, **variables):
    job = Job(folder, gaudi("1.19.1"), DOCKER_HOST=f"unix://{folder}/none", **variables)
    job.action = folder / "action"  # as GitHub downloads it, with nothing compiled
    shutil.copytree(CHECKOUT / "ci_matrix", job.action / "ci_matrix", ignore=shutil.ignore_patterns("__pycache__"))
    script = new_script(folder)
    bare = best(20, "bash", "-e", script, env=job.env)
    job.preflight(image=GAUDI_IMAGE.format("1.20.0"), guard_steps="all")
    first = run("bash", "-e", new_script(folder), env=job.env)
    # The launcher lets a script through that it has met before, so each run gets its own.
    guarded = min((run("bash", "-e", new_script(folder), env=job.env) for _ in range(20)), key=lambda r: r.seconds)
    assert [step.verdict for step in job.finish().steps] == ["passed"] * 21
    detail = f"{guarded.cpu:.3f} s of CPU; the bare step takes {bare.seconds:.3f} s"
    figure(f"added to a step {where}, seconds", guarded.seconds - bare.seconds, 0.2, detail)
    figure("the same for a job's first step, which compiles the guard", first.seconds - bare.seconds)


with tempfile.TemporaryDirectory() as host, tempfile.TemporaryDirectory() as container:
    measure("on the host", Path(host))
    measure("in a job container", Path(container), CI_MATRIX_CONTAINER_ID="1")
finish()
