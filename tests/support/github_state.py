"""What the stand-in for GitHub holds. Each thing is its reply's dict, which a test may change."""

import dataclasses
import io
import itertools
import zipfile
from datetime import datetime, timedelta, timezone

from ci_matrix.agent.record import RECORD_FILE, artifact_name, dump_record

BOT = {"login": "github-actions[bot]", "type": "Bot"}
SHA = "a" * 40
LABELS = ("self-hosted", "gaudi2")
_UNFINISHED = ("in_progress", "queued", "waiting", "pending")


def ago(**span):
    return datetime.now(timezone.utc).replace(microsecond=0) - timedelta(**span)


def stamp(time):
    return time and time.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _progress(state):
    unfinished = state in _UNFINISHED
    return {"status": state if unfinished else "completed", "conclusion": None if unfinished else state}


class Repository:
    def __init__(self, name, url):
        self.name, self.url, self.site = name, url, f"https://github.example/{name}"
        self.default_branch, self.has_issues = "main", True
        self.private, self.pushed_at = False, ago(days=1)
        self.user = BOT  # whose token it is
        self.workflows, self.runs, self.jobs, self.artifacts, self.runners = {}, {}, {}, {}, []
        self.issues, self.statuses, self.comments = [], [], []
        self.commits = {}  # each one's message and author by its id, the oldest first
        self.groups, self._runner_ids = {}, {}  # by id; by name, whether it is registered or not
        self.files, self.files_at, self.changed_at = {}, {}, {}  # by path; by commit, then path; by path
        self.ids = itertools.count(1001)
        self.default_group = self.group("Default")

    def workflow(self, name="nightly", *, cron=None, text=None, **fields):
        """Unless told otherwise, it is scheduled for three hours ago each day."""
        cron = cron or f"{ago(hours=3):%M %H} * * *"
        path = f".github/workflows/{name}.yml"
        self.files[path] = text or (
            f'name: {name}\non:\n  schedule:\n    - cron: "{cron}"\n'
            "jobs:\n  tests:\n    runs-on: [self-hosted, gaudi2]\n    steps:\n      - run: pytest\n"
        )
        old = stamp(ago(days=400))
        workflow = Workflow(id=next(self.ids), name=name, path=path, state="active", created_at=old, updated_at=old)
        workflow.update(html_url=f"{self.site}/blob/main/{path}", **fields)
        workflow.hub, self.workflows[workflow["id"]] = self, workflow
        return workflow

    def runner(self, name="runner-x", labels=("gaudi2",), *, status="online", organisation=False, group=None, **fields):
        """`labels` are its custom ones, or None for a scale set's runner. One with a `group` is the organisation's."""
        runner = Runner(id=self.runner_id(name), name=name, os="linux", status=status, busy=False, labels=[])
        runner.scope, runner.group = "/orgs/" if organisation or group else "/repos/", group or self.default_group
        runner.update(runner_group_id=runner.group["id"], **fields)
        if labels is not None:
            runner.set_labels(labels)
        self.runners.append(runner)
        return runner

    def runner_id(self, name):
        """A runner and the jobs that ran on one of its name have the same, unless a test gives another."""
        return self._runner_ids.setdefault(name, len(self._runner_ids) + 1)

    def group(self, name, *, is_open=True, **fields):
        """`is_open` says whether this repository may use it."""
        group = Group(id=len(self.groups) + 1, name=name, **{"inherited": False} | fields)
        group.is_open, self.groups[group["id"]] = is_open, group
        return group

    def issue(self, title, body, *, user, labels=(), **fields):
        number = len(self.issues) + 1
        self.issues.append(
            {"number": number, "title": title, "body": body, "state": "open", "user": user}
            | {"labels": [{"name": name} for name in labels], "html_url": f"{self.site}/issues/{number}", **fields}
        )
        return self.issues[-1]


class Workflow(dict):
    def run(self, *, hours_ago=3, event="schedule", sha=SHA, fork=None, **fields):
        """Its status, conclusion and end follow from its jobs, as they are added."""
        hub, start = self.hub, ago(hours=hours_ago)
        run = Run(id=next(hub.ids), workflow_id=self["id"], name=self["name"], path=self["path"], event=event)
        run.update(_progress("queued"), head_sha=sha, head_branch=hub.default_branch, run_attempt=1)
        run.update(dict.fromkeys(("created_at", "run_started_at", "updated_at"), stamp(start)))
        run.update(repository={"full_name": hub.name}, head_repository={"full_name": fork or hub.name})
        run.update(html_url=f"{hub.site}/actions/runs/{run['id']}", **fields)
        run.hub, run.start, run.jobs, hub.runs[run["id"]] = hub, start, [], run
        return run

    def nights(self, *minutes, name="tests"):
        """Earlier nights, the latest first, on which the job passed in so many minutes."""
        return [self.run(hours_ago=3 + 24 * n).job(name, minutes=took) for n, took in enumerate(minutes, 1)]


class Run(dict):
    indexed = True  # False: only lists with no filter show it

    def job(self, name="tests", state="success", *, minutes=40, runner="runner-x", labels=LABELS, **more):
        """`state` is a conclusion, or an unfinished job's status. With no runner, `minutes` were queued."""
        hub, number = self.hub, next(self.hub.ids)
        job = Job(id=number, run_id=self["id"], run_attempt=self["run_attempt"], name=name, labels=list(labels))
        job.update(head_sha=self["head_sha"], created_at=stamp(self.start), started_at=stamp(self.start))
        job.update(html_url=f"{self['html_url']}/job/{number}")
        job.update(check_run_url=f"{hub.url}/repos/{hub.name}/check-runs/{number}")
        job.run, hub.jobs[number] = self, job
        self.jobs.append(job)
        return job.become(state, minutes=minutes, runner=runner, **more)

    def rerun(self, *, hours_ago, only=None):
        """With `only`, the other jobs are carried over as GitHub does it: under new ids, with their old times."""
        carried = [job for job in self.latest_jobs if only and job not in only]
        self.start = ago(hours=hours_ago)
        self.update(run_attempt=self["run_attempt"] + 1, run_started_at=stamp(self.start))
        for old in carried:
            job = Job(old, id=next(self.hub.ids), run_attempt=self["run_attempt"])
            vars(job).update(vars(old))
            self.hub.jobs[job["id"]] = job
            self.jobs.append(job)
        return self

    @property
    def latest_jobs(self):
        return [job for job in self.jobs if job.get("run_attempt") == self["run_attempt"]]

    def artifact(self, name, data, *, created_at=None, **fields):
        artifact = Artifact(id=next(self.hub.ids), name=name, size_in_bytes=len(data), expired=False)
        origin = {"id": self["id"], "head_branch": self["head_branch"], "head_sha": self["head_sha"]}
        artifact.update(created_at=stamp(created_at or self.start), workflow_run=origin, **fields)
        artifact.data, self.hub.artifacts[artifact["id"]] = data, artifact
        return artifact

    def follow_jobs(self):
        jobs = self.latest_jobs
        states = {job["conclusion"] or job["status"] for job in jobs}
        self.update(_progress(next((s for s in (*_UNFINISHED, "failure", "cancelled") if s in states), "success")))
        self["updated_at"] = max(job["completed_at"] or job["started_at"] for job in jobs)


class Job(dict):
    def become(self, state, *, minutes=40, runner="runner-x", annotations=(), log=None):
        """An annotation is its message, or its dict."""
        runner = None if state in _UNFINISHED[1:] or state == "skipped" else runner
        start = self.run.start
        end = None if state in _UNFINISHED else start + timedelta(minutes=minutes)
        step = {"name": "Run pytest", "number": 1, "started_at": stamp(start), "completed_at": stamp(end)}
        self.update(_progress(state), completed_at=stamp(end), runner_name=runner or "")
        self.update(runner_id=self.run.hub.runner_id(runner) if runner else 0, runner_group_name=runner and "Default")
        self["steps"] = [step | _progress(state)] if runner else []
        self.log = log.encode() if isinstance(log, str) else log
        self.annotations = [
            note if isinstance(note, dict) else {"annotation_level": "failure", "title": "", "message": note}
            for note in annotations
        ]
        self.run.follow_jobs()
        return self

    def ran_on(self, runner):
        self.update(runner_id=runner["id"], runner_name=runner["name"], runner_group_name=runner.group["name"])
        return self

    def record(self, record, *, by_id=True):
        """Uploads a run record as this job's. Without `by_id`, its name lacks the job's id, as under act."""
        ids = {"run_id": self["run_id"], "attempt": self["run_attempt"], "check_run_id": self["id"] if by_id else None}
        facts = dataclasses.replace(record.job, **ids)
        record = dataclasses.replace(record, job=facts, runner=record.runner or self["runner_name"])
        late = record.stage == "final" and self["completed_at"]
        created_at = datetime.fromisoformat(late.replace("Z", "+00:00")) if late else self.run.start
        name = artifact_name(record, f"{self['id']:x}")
        return self.run.artifact(name, zipped({RECORD_FILE: dump_record(record)}), created_at=created_at)


class Runner(dict):
    @property
    def custom_labels(self):
        return [label["name"] for label in self["labels"] if label["type"] == "custom"]

    def set_labels(self, names):
        default = [{"name": name, "type": "read-only"} for name in ("self-hosted", "Linux", "X64")]
        self["labels"] = default + [{"name": name, "type": "custom"} for name in names]


class Group(dict):
    pass


class Artifact(dict):
    pass
