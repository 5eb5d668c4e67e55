"""Works out what the runner files should say, from the runners on which jobs were seen to run. Pure."""

from __future__ import annotations

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from fnmatch import fnmatchcase

from ci_matrix.core.errors import BadInputError
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.labels import label_set, pool_labels, pool_pattern
from ci_matrix.core.versions import numbers
from ci_matrix.fleet.runner_files import RUNNER_NAME, facts_to_record, new_runner_text, updated_text
from ci_matrix.project.model import Project, Runner
from ci_matrix.project.schema import CPU
from ci_matrix.render.importing import free_name
from ci_matrix.render.stubs import name_for
from ci_matrix.sync.reading import Execution
from ci_matrix.sync.sighting import host_differences, merged_host
from ci_matrix.vendors.cuda.compatibility import capability_of
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import kind_hinted
from ci_matrix.workflows.runners import Selector

_DEFAULT_GROUP = "default"
# Runners that each took one job, and whose names differ only in a long last word, are a pool from so many on.
_FEWEST_OF_A_POOL, _FEWEST_IF_SCRAMBLED = 3, 2
_LAST_WORD = re.compile(r"(.+[-_])(?![a-z]*[0-9]+$)([a-z0-9]{5,})")
_ONE_NIGHT = timedelta(hours=12)

KindOf = Callable[[Execution], str | None]


@dataclass
class SeenRunner:
    """A machine or a pool, with the jobs that ran on it, newest first."""

    file: Runner | None
    match: str | None  # a glob of its names; None for a machine
    executions: list[Execution] = field(default_factory=list)

    @property
    def recorded_host(self) -> Host | None:
        return self.file.host if self.file else None

    @property
    def is_cpu(self) -> bool:
        return bool(self.file and self.file.host.kind == CPU)

    @property
    def labels(self) -> list[str]:
        """Returns all that its jobs asked for. GITHUB_TOKEN may not list a runner's own."""
        spellings = {label.lower(): label for one in self.executions for label in one.labels}
        return sorted(spellings.values(), key=lambda label: (label.lower() != "self-hosted", label.lower()))

    @property
    def group(self) -> str | None:
        name = self.executions[0].job.runner_group_name
        needs_one = not all(one.labels for one in self.executions)
        return name if name and (needs_one or name.lower() != _DEFAULT_GROUP) else None


def seen_runners(project: Project, executions: Sequence[Execution]) -> list[SeenRunner]:
    """Returns the runner of each execution, with its file if it has one."""
    by_name = {runner.name.lower(): SeenRunner(runner, runner.match) for runner in project.all_runners}
    pools = [each for each in by_name.values() if each.match]
    patterns = _patterns(executions)
    # Those whose names show a pool come first, so that their patterns can catch the rest of it.
    for one in sorted(executions, key=lambda one: (one.job.runner_name not in patterns, one.job.runner_name)):
        name, pattern = one.job.runner_name.lower(), patterns.get(one.job.runner_name)
        seen = by_name.get(name) or next((pool for pool in pools if _belongs(one, pool, patterns)), None)
        if not seen:
            seen = SeenRunner(None, pattern)
            if pattern:
                pools.append(seen)
            else:
                by_name[name] = seen
        seen.executions.append(one)
    found = [each for each in (*by_name.values(), *(pool for pool in pools if not pool.file)) if each.executions]
    for seen in found:
        seen.executions.sort(key=lambda one: (one.began, one.job.id), reverse=True)
    return _with_stubs(found, [each.file for each in by_name.values() if each.file and not each.executions])


def _patterns(executions: Sequence[Execution]) -> dict[str, str]:
    """Returns a glob for each runner that is one of a pool: its name shows that, or it is one of many used once."""
    jobs = Counter(one.job.runner_name for one in executions)
    patterns, alike = {}, defaultdict(set)
    for one in executions:
        name = one.job.runner_name
        if pattern := pool_pattern(name, one.job.labels):
            patterns[name] = pattern
        elif jobs[name] == 1 and (ending := _LAST_WORD.fullmatch(name)) and not kind_hinted("label", ending[2]):
            alike[glob.escape(ending[1]) + "?" * len(ending[2]), label_set(one.labels)].add(name)
    for (pattern, _), names in alike.items():
        is_scrambled = all(re.search(r"[0-9][a-z][a-z0-9]*$", name) for name in names)
        if len(names) >= (_FEWEST_IF_SCRAMBLED if is_scrambled else _FEWEST_OF_A_POOL):
            patterns |= dict.fromkeys(names, pattern)
    return patterns


def _belongs(one: Execution, pool: SeenRunner, patterns: Mapping[str, str]) -> bool:
    """Says whether a job ran in a pool. A cloud names the machines of all pools alike, so labels tell those apart."""
    if not fnmatchcase(one.job.runner_name.lower(), (pool.match or "").lower()):
        return False
    if pool.file and pool.match not in patterns.values():  # someone wrote it by hand
        return True
    ours, theirs = pool_labels(pool.file.labels if pool.file else pool.executions[0].labels), pool_labels(one.labels)
    return ours == theirs or (one.job.runner_name in patterns and (ours <= theirs or theirs <= ours))


def _with_stubs(found: list[SeenRunner], unused: Sequence[Runner]) -> list[SeenRunner]:
    """Gives a new runner the file that `init` wrote for its labels, which would otherwise stay without versions."""
    stubs = [each for each in unused if not each.match and each.name == name_for(Selector(each.labels, each.group))]
    for seen in (each for each in found if not each.file):
        seen.file = next((each for each in stubs if label_set(each.labels) <= label_set(seen.labels)), None)
        if seen.file:
            stubs.remove(seen.file)
            seen.match = seen.match or glob.escape(seen.executions[0].job.runner_name)
    return found


@dataclass
class RunnerFiles:
    """The runner files that must change, and what there is to say of the runners."""

    texts: dict[str, str] = field(default_factory=dict)  # by path
    findings: list[Finding] = field(default_factory=list)


def runner_files(project: Project, runners: Sequence[SeenRunner], kind_of: KindOf) -> RunnerFiles:
    """Returns the files of these runners. `kind_of` names a job's vendor, for a runner whose logs show no host."""
    result = RunnerFiles()
    taken = [runner.name for runner in project.all_runners]
    for seen in runners:
        host, differs = _host_of(seen)
        kind = host.kind if host else next(filter(None, map(kind_of, seen.executions)), None)
        if seen.file:
            name, path = seen.file.name, seen.file.file
        elif kind:
            name = free_name(_name_of(seen) or kind, taken)
            path = project.runner_file(name)
            taken.append(name)
        else:
            continue
        try:
            text = _updated(seen, seen.file, host) if seen.file else _new(seen, name, host or Host(kind or ""))
        except BadInputError as error:
            message = f"its file was left alone, since what GitHub says of it does not fit: {error.problems[0].cause}"
            differs = [Finding.of("not-recorded", Verdict.WARN, message, "check the runner, and edit its file by hand")]
        else:
            result.texts[path] = text
        if seen.file and host and host.kind != seen.file.host.kind:
            message = f"its jobs show a {host.kind} host, and its file says {seen.file.host.kind}"
            differs = [Finding.of("not-recorded", Verdict.WARN, message, "correct its `kind`, and sync again")]
        result.findings += [each.on_runner(name, file=path, line=1) for each in differs]
    return result


def _name_of(seen: SeenRunner) -> str:
    own = seen.executions[0].job.runner_name
    if not seen.match:
        return own if RUNNER_NAME.fullmatch(own) else name_for(Selector((own,)))
    return name_for(Selector(tuple(seen.labels), seen.group))


def _new(seen: SeenRunner, name: str, host: Host) -> str:
    own = seen.executions[0].job.runner_name
    match = seen.match or (None if name.lower() == own.lower() else glob.escape(own))
    return new_runner_text(host, Selector(tuple(seen.labels), seen.group), match)


def _updated(seen: SeenRunner, runner: Runner, host: Host | None) -> str:
    if host and host.kind != runner.host.kind:
        return runner.node.source.text
    facts = facts_to_record(runner.host, host) if host else {}
    if seen.match and not runner.match:
        facts["match"] = seen.match
    if seen.group and not (runner.group or "").lower().endswith(seen.group.lower()):  # it may start with `org/`
        facts["group"] = seen.group
    labels = [label for label in seen.labels if label.lower() not in label_set(runner.labels)]
    return updated_text(runner, facts, labels)


def _host_of(seen: SeenRunner) -> tuple[Host | None, list[Finding]]:
    """Returns the host to record, and a finding if a pool's hosts differ.

    A machine is as its last job saw it. A pool is as its oldest host, since any of its hosts may take a job.
    """
    sighted = [(one, one.host) for one in seen.executions if one.host]
    alike: list[list[tuple[Execution, Host]]] = []  # the newest first, in each and of all
    for one, host in sighted:
        same = next((each for each in alike if not host_differences(each[0][1], host)), None)
        if same is None:
            alike.append(same := [])
        same.append((one, host))
    if not alike:
        return None, []
    is_pool = len({one.job.runner_name for one, _ in sighted}) > 1
    since = alike[0][-1][0].began - _ONE_NIGHT  # a host that was last seen before that has been upgraded
    present = [each for each in alike if each[0][0].began > since] if is_pool else alike[:1]
    chosen = min(present, key=lambda each: _age(each[0][1]))
    hosts = [host for _, host in chosen]
    host = merged_host(hosts)
    if is_pool:  # preflight stops a job that finds fewer devices than its runner file says
        host = replace(host, devices=min((each.devices for each in hosts if each.devices), default=None))
    return host, list(_differences(alike, host, are_all_present=len(present) > 1)) if is_pool else []


def _age(host: Host) -> tuple[object, ...]:
    """Returns a value that is lowest for the oldest driver, and then the oldest GPU, whichever was seen last."""
    return not host.driver, numbers(host.driver), numbers(capability_of(host)), host.model or "", host.firmware or ""


def _differences(
    alike: Sequence[Sequence[tuple[Execution, Host]]], recorded: Host, are_all_present: bool
) -> Iterator[Finding]:
    if len(alike) > 1:
        listed = "; ".join(f"{_describe(host)}, last on {one.began:%Y-%m-%d}" for (one, host), *_ in alike[:5])
        message = f"the pool's hosts differ: {listed}. Its file has {_describe(recorded)}"
        fix = "bring them to one version, or give each kind a label of its own"
        finding = Finding.of("pool-differs", Verdict.WARN, message, fix)
        yield finding if are_all_present else replace(finding, level=Level.NOTE, fix="")


def _describe(host: Host) -> str:
    versions = (f"{name} {version}" for name in ("driver", "firmware") if (version := getattr(host, name)))
    return " with ".join(filter(None, [host.model or host.kind, " and ".join(versions)]))
