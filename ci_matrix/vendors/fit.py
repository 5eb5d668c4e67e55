"""Does a host have what a job needs, and is it still what its runner file says? Pure functions."""

from __future__ import annotations

import re
from typing import Iterator, Sequence

from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import Bound, in_series, numbers, same_series, satisfies
from ci_matrix.vendors.model import Host, Judgement, Needs, Software, TeamRule
from ci_matrix.vendors.registry import VENDORS

_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct", "radeon", "intel", "r", "tm", "gpu"}
# A name that a table cut short, or that a tool gives to any device that it does not know.
_VAGUE_MODEL = re.compile(r"\.\.\.$|Radeon Graphics$|Graphics \[0x")
_RECORD_IT = "record it with `check-firmware --probe --update`"


def judge_fit(needs: Needs, host: Host, team_rules: Sequence[TeamRule] = ()) -> list[Judgement]:
    """The software's judgement, and then one for each other need that is not known to be met."""
    judgements = [judge_software(needs.software, host, team_rules)]
    if needs.software and needs.software.kind != host.kind:
        return judgements
    judgements += _unmet_devices(needs, host)
    judgements += _unmet_requirement("driver", needs.driver, host)
    judgements += _unmet_requirement("firmware", needs.firmware, host)
    return judgements


def judge_software(software: Software | None, host: Host, team_rules: Sequence[TeamRule] = ()) -> Judgement:
    if software and software.kind != host.kind:
        reason = f"it is a {host.kind} machine, and the job's software is {software}"
        return Judgement("other-vendor", Verdict.MISMATCH, reason, fix=f"send the job to a {software.kind} runner")
    if not software or not software.release:
        example = VENDORS[host.kind].RULES.versions["software"]["example"].partition(",")[0]
        reason = f"the job's {host.kind} release cannot be told, so it was not compared with the host"
        return Judgement("unknown-software", Verdict.UNKNOWN, reason, fix=f"say it, like `software: {example}`")
    return _team_judgement(software, host, team_rules) or VENDORS[host.kind].judge(software.release, host)


def same_model(kind: str, wanted: str, actual: str) -> bool | None:
    """`H100` is `NVIDIA H100 80GB HBM3`, and `A10` is not `A10G`. None where a name is too vague to tell."""
    for one, other in ((wanted, actual), (actual, wanted)):
        pattern = VENDORS[kind].RULES.model_names.get("".join(_words(one)))
        if (pattern and re.search(pattern, other, re.IGNORECASE)) or _is_within(_words(one), _words(other)):
            return True
    return None if is_vague(actual) or is_vague(wanted) else False


def is_vague(model: str) -> bool:
    return bool(_VAGUE_MODEL.search(model))


def same_version(kind: str, field: str, recorded: str, live: str) -> bool | None:
    vendor = VENDORS[kind]
    ours, theirs = vendor.RULES.comparable(field, recorded), vendor.RULES.comparable(field, live)
    if not ours or not theirs:
        return None
    return vendor.same_driver(ours, theirs) if field == "driver" else same_series(ours, theirs)


def find_drift(recorded: Host, live: Host) -> list[Judgement]:
    """Only of what both know."""

    def drift(what: str, now: object, then: object) -> Judgement:
        reason = f"its {what} is {now}, and its runner file says {then}"
        return Judgement(
            "drift", Verdict.DRIFT, reason, fix="if that is meant, record it with `check-firmware --update`"
        )

    if recorded.kind != live.kind:
        return [drift("kind", live.kind, recorded.kind)]
    found = []
    for field in ("driver", "firmware"):
        then, now = getattr(recorded, field), getattr(live, field)
        if then and now and same_version(live.kind, field, then, now) is False:
            found.append(drift(field, now, then))
    if recorded.model and live.model and same_model(live.kind, recorded.model, live.model) is False:
        found.append(drift("model", live.model, recorded.model))
    if recorded.devices is None or live.devices is None or recorded.devices == live.devices:
        return found
    if live.devices > recorded.devices:
        return [*found, drift("number of devices", live.devices, recorded.devices)]
    reason = f"only {live.devices} of the {recorded.devices} devices in its runner file are there"
    fix = "look for the missing ones on the host; if a job is meant to see fewer, correct `devices`"
    return [*found, Judgement("device-missing", Verdict.RUNNER_FAULT, reason, fix=fix)]


def _team_judgement(software: Software, host: Host, team_rules: Sequence[TeamRule]) -> Judgement | None:
    rules = VENDORS[host.kind].RULES
    version = rules.comparable("driver", host.driver) or rules.comparable("firmware", host.firmware)
    for rule in team_rules if version else ():
        covers = not rule.software.release or in_series(numbers(software.release), numbers(rule.software.release))
        if version and rule.software.kind == software.kind and covers and satisfies(version, rule.host):
            fits = {Verdict.OK: "fits", Verdict.MISMATCH: "does not fit"}.get(rule.verdict, "may not fit")
            bounds = ",".join(map(str, rule.host))
            fix = "" if rule.verdict is Verdict.OK else f"install a version outside {bounds}, or use another image"
            evidence = f"the team's own line at {rule.source}: {rule.reason}"
            return Judgement("team-rule", rule.verdict, f"{software} {fits} its version {version}", evidence, fix)
    return None


def _unmet_devices(needs: Needs, host: Host) -> Iterator[Judgement]:
    if needs.devices and host.devices is None:
        reason = f"the job needs {needs.devices} devices, and their number is unknown"
        yield Judgement("devices", Verdict.UNKNOWN, reason, fix=_RECORD_IT)
    elif needs.devices and host.devices is not None and host.devices < needs.devices:
        reason = f"the job needs {needs.devices} devices, and it has {host.devices}"
        yield Judgement("devices", Verdict.MISMATCH, reason, fix="send the job to a larger runner, or lower `devices`")
    if needs.model:
        is_same = same_model(host.kind, needs.model, host.model) if host.model else None
        reason = f"the job needs the model {needs.model}, and its own is {host.model or 'unknown'}"
        if is_same is None:
            yield Judgement("model", Verdict.UNKNOWN, reason, fix=_RECORD_IT)
        elif not is_same:
            yield Judgement("model", Verdict.MISMATCH, reason, fix="send the job to such a runner, or change `model`")


def _unmet_requirement(field: str, bounds: Sequence[Bound], host: Host) -> Iterator[Judgement]:
    if not bounds:
        return
    rules = VENDORS[host.kind].RULES
    version = rules.comparable(field, getattr(host, field))
    # A pin may be pasted with its hash, which the host's version has lost.
    plain = [Bound(bound.operator, rules.comparable(field, bound.version) or bound.version) for bound in bounds]
    is_met = satisfies(version, plain) if version else None
    wanted = ",".join(map(str, bounds))
    reason = f"the job requires {field} {wanted}, and its own is {version or 'unknown'}"
    if is_met is None:
        fix = "these versions have no order; pin one with ==" if version else _RECORD_IT
        yield Judgement("requires", Verdict.UNKNOWN, reason, fix=fix)
    elif not is_met:
        yield Judgement("requires", Verdict.MISMATCH, reason, "the target's `requires`", f"install {field} {wanted}")


def _words(model: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", model[:200].lower()) if word not in _BRANDS]


def _is_within(part: list[str], whole: list[str]) -> bool:
    """Spaces do not count: `RTX4090` is within `RTX 4090 D`."""
    runs = {"".join(whole[start : start + length]) for start in range(len(whole)) for length in (1, 2, 3)}
    return bool(part) and (runs.issuperset(part) or "".join(part) in runs)
