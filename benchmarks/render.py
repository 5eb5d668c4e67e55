"""`render` of 1,000 runners and 200 workflows, beside libyaml alone and ghagen. It needs the extra `benchmarks`.

Each is a fresh process that reads the same files and writes as many workflows.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from fleets import write_fleet
from measuring import CI_MATRIX, figure, finish, require, run

require("ghagen", extra="benchmarks")

READ = """
import pathlib, yaml
def read(folder):
    return {path.name: yaml.load(path.read_bytes(), yaml.CSafeLoader) for path in pathlib.Path(folder).iterdir()}
runners, workflows, out = read("runners"), read("workflows"), pathlib.Path(".github/workflows")
out.mkdir(parents=True)
"""
LIBYAML = (
    READ
    + "for name, workflow in workflows.items(): (out / name).write_text(yaml.dump(workflow, Dumper=yaml.CSafeDumper))"
)
GHAGEN = (
    READ
    + """
from ghagen import App, Job, On, ScheduleTrigger, Step, Workflow
app = App(lockfile=None)
for name, source in workflows.items():
    job = source["jobs"]["tests"]
    steps = [Step(**step) for step in job["steps"]]
    on = On(schedule=[ScheduleTrigger(**source[True]["schedule"][0])])
    jobs = {
        f"tests--{target['image']}": Job(runs_on=job["runs-on"], container=target["image"], steps=steps)
        for target in job["accelerator"]["targets"]
    }
    app.add_workflow(Workflow(name=source["name"], on=on, jobs=jobs), name)
app.synth()
"""
)
COMMANDS = {
    "libyaml": [sys.executable, "-c", LIBYAML],
    "render": [*CI_MATRIX, "render"],
    "ghagen": [sys.executable, "-c", GHAGEN],
}

with tempfile.TemporaryDirectory() as name:
    folder, times = write_fleet(Path(name), 1000), {name: [] for name in COMMANDS}
    for _ in range(5):
        for name, command in COMMANDS.items():
            done = run(*command, cwd=folder)
            assert done.code == 0 and len(list(folder.glob(".github/workflows/nightly-*"))) == 200
            times[name].append(done.seconds)
            shutil.rmtree(folder / ".github")
floor = min(times.pop("libyaml"))
for name, seconds in times.items():
    figure(
        f"{name}, times libyaml alone",
        min(seconds) / floor,
        5 if name == "render" else None,
        f"{min(seconds):.2f} s, {floor:.2f} s",
    )
finish()
