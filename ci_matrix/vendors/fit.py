"""Judges whether a host has what a job needs, and whether it is still what its runner file says. Pure functions."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import Iterator, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict, rank
from ci_matrix.core.versions import Bound, in_series, numbers, same_series, satisfies
from ci_matrix.vendors.model import Host, Needs, Software, TeamRule
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.vendors.vendor import RECORD_IT, Rules

_BRANDS = {"r", "tm", "gpu", *(brand for vendor in VENDORS.values() for brand in vendor.rules.model_brands)}
_MEMORY = re.compile(r"(?<![a-z\d])(\d{1,3}) ?G(?:i?B)?(?![a-z\d])", re.IGNORECASE)


def judge_fit(needs: Needs, host: Host, team_rules: Sequence[TeamRule] = ()) -> list[Finding]:
    """Returns the finding on the software, and then one for each other need that is not known to be met."""
    of_software = judge_software(needs.software, host, team_rules, lacks_compat=needs.lacks_compat)
    return [of_software] if of_software.rule == "other-vendor" else [of_software, *judge_needs(needs, host)]


def judge_needs(needs: Needs, host: Host) -> Iterator[Finding]:
    """Yields a finding for each need but the software that is not known to be met."""
    yield from _unmet_devices(needs, host)
    yield from _unmet_requirement("driver", needs.driver, host)
    yield from _unmet_requirement("firmware", needs.firmware, host)


def judge_software(
    software: Software | None, host: Host, team_rules: Sequence[TeamRule] = (), *, lacks_compat: bool = False
) -> Finding:
    """Returns whether a release of a vendor's software runs on a host. The team's own rules win over the vendor's."""
    vendor = VENDORS[host.kind]
    if software and software.kind != host.kind and software.is_torch_wheel and not vendor.rules.has_torch_build:
        software = None  # a plug-in drives the device, so torch's own build says nothing
    if software and software.kind != host.kind:
        reason = f"it is a {host.kind} machine, and the job's software is {software}"
        fix = f"send the job to a {software.kind} runner"
        return Finding.of(
            "other-vendor", Verdict.MISMATCH, reason, fix, software=str(software), subject="kind", actual=host.kind
        )
    if not software or not software.release:
        if not vendor.rules.compatibility:
            return vendor.judge("", host)  # with no rules, a release would not help
        example = vendor.rules.versions["software"]["example"].partition(",")[0]
        reason = f"the job's {host.kind} release cannot be told, so it was not compared with the host"
        return Finding.of("unknown-software", Verdict.UNKNOWN, reason, fix=f"say it, like `software: {example}`")
    without_compat = vendor.judge_without_compat(software.release, host) if lacks_compat else None
    of_driver = vendor.judge(software.release, host)
    of_vendor = filter(None, (vendor.judge_architecture(software, host), of_driver, without_compat))
    found = _team_judgement(software, host, team_rules) or max(of_vendor, key=lambda found: rank(found.verdict))
    if not found.subject:  # a rule names its subject only where that is not the host's version
        subject, version = _leading_version(host)
        found = replace(found, subject=subject, actual=version)
    return replace(found, software=str(software))


def _leading_version(host: Host) -> tuple[str, str | None]:
    """Returns the name and value of the version that software is judged by: the driver, or else the firmware."""
    rules = VENDORS[host.kind].rules
    driver, firmware = rules.comparable("driver", host.driver), rules.comparable("firmware", host.firmware)
    return ("firmware", firmware) if firmware and not driver else ("driver", driver)


def note_slices(host: Host) -> list[Finding]:
    """Returns a note where MIG has split the host's GPUs."""
    if not host.slices:
        return []
    named = ", ".join(f"{count} x {name}" for name, count in Counter(host.slices).items())
    message = f"a program gets a MIG slice of its {host.model or 'GPU'}, and not the whole: {named}"
    return [Finding.of("sliced-devices", Verdict.OK, message)]


def judge_image_settings(settings: Mapping[str, str], host: Host) -> list[Finding]:
    """Returns the reasons for which the container runtime would refuse an image with these variables."""
    subject, version = _leading_version(host)
    found = VENDORS[host.kind].judge_image_settings(settings, host)
    return [replace(finding, subject=subject, actual=version) for finding in found]


def same_model(kind: str, wanted: str, actual: str) -> bool | None:
    """Says whether a device is of the wanted model, or None where a name is too vague to tell.

    `H100` is `NVIDIA H100 80GB HBM3`, and `A10` is not `A10G`. Many names leave out the memory or the form factor, as
    `H100 PCIe` does its 80 GB.
    """
    rules = VENDORS[kind].rules
    (wanted_chip, asked), (actual_chip, told) = (_apart_from_details(rules, name) for name in (wanted, actual))
    if any(told.get(detail, value) != value for detail, value in asked.items()):
        return False
    is_same = _same_chip(rules, wanted_chip, actual_chip) if _words(wanted_chip) or not asked else True
    return None if is_same and asked.keys() - told.keys() else is_same


def _apart_from_details(rules: Rules, model: str) -> tuple[str, dict[str, str]]:
    """Returns the name without its memory and form factor, and whichever of those it had."""
    memory = _MEMORY.search(model[:200])
    details = {"memory": memory[1]} if memory else {}
    model = _MEMORY.sub("", model[:200])
    for form, pattern in rules.model_forms.items():
        model, times = re.subn(rf"(?<![a-z])(?:{pattern})(?![a-z])", "", model, flags=re.IGNORECASE)
        if times:
            details["form"] = form
    return model, details


def _same_chip(rules: Rules, wanted: str, actual: str) -> bool | None:
    if _is_of_another_family(wanted, actual) or _is_of_another_family(actual, wanted):
        return False
    ours, theirs = (set(re.findall("[a-z]+", name.lower())) for name in (wanted, actual))
    if (ours - theirs).intersection(rules.model_variants):  # `RTX 3080` is within `RTX 3080 Ti`, and yet is not one
        return None if is_vague(actual) else False
    wanted_family, actual_family = (rules.model_names.get("".join(_words(name))) for name in (wanted, actual))
    if wanted_family and (wanted_family == actual_family or re.search(wanted_family, actual, re.IGNORECASE)):
        return True
    if _is_within(_words(wanted), _words(actual)):
        return True
    if actual_family and re.search(actual_family, wanted, re.IGNORECASE):
        return None  # an `MI300` may be an MI300A
    if _is_within(_words(actual), _words(wanted)):
        return True
    return None if is_vague(actual) or is_vague(wanted) else False


def _is_of_another_family(cut: str, other: str) -> bool:
    """Says whether a name that is cut short still shows another chip's number, as `A100-SX...` does beside `H100`."""
    if not is_cut_short(cut) or is_cut_short(other):
        return False
    is_cut_between_words = re.search(r"\W\.\.\.$", cut)
    whole_words = _words(cut) if is_cut_between_words else _words(cut)[:-1]
    other_words = _words(other)
    numbered = [word for word in whole_words if not word.isalpha()]
    others = "".join(word for word in other_words if not word.isalpha())
    if not numbered or not others:
        return False
    return numbered[0] not in "".join(other_words) and others not in "".join(whole_words)


def is_cut_short(model: str) -> bool:
    return model.endswith("...")


def is_vague(model: str) -> bool:
    """Says whether a table cut the name short, or a tool gives it to any device that it does not know."""
    return is_cut_short(model) or any(re.search(vendor.rules.vague_models, model) for vendor in VENDORS.values())


def same_version(kind: str, field: str, recorded: str, live: str) -> bool | None:
    """Says whether a host's driver or firmware is the recorded one, or None where that cannot be told."""
    vendor = VENDORS[kind]
    ours, theirs = vendor.rules.comparable(field, recorded), vendor.rules.comparable(field, live)
    if not ours or not theirs:
        return None
    return vendor.same_driver(ours, theirs) if field == "driver" else same_series(ours, theirs)


def find_drift(recorded: Host, live: Host) -> list[Finding]:
    """Returns the ways in which a host differs from its runner file, of the facts that both know."""

    def drift(subject: str, now: object, then: object) -> Finding:
        what = "number of devices" if subject == "devices" else subject
        reason = f"its {what} is {now}, and its runner file says {then}"
        fix = "if that is meant, record it with `check-firmware --update`"
        return Finding.of("drift", Verdict.DRIFT, reason, fix, subject=subject, expected=str(then), actual=str(now))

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
        return [*found, drift("devices", live.devices, recorded.devices)]
    reason = f"only {live.devices} of the {recorded.devices} devices in its runner file are there"
    fix = "look for the missing ones on the host; if a job is meant to see fewer, correct `devices`"
    return [*found, Finding.of("device-missing", Verdict.RUNNER_FAULT, reason, fix=fix)]


def _team_judgement(software: Software, host: Host, team_rules: Sequence[TeamRule]) -> Finding | None:
    """Returns the verdict of the first line of `compatibility:` that covers the pair, if any does."""
    _, version = _leading_version(host)
    for rule in team_rules:
        covers = not rule.software.release or _is_in_series(software.release or "", rule.software.release)
        if version and rule.software.kind == software.kind and covers and satisfies(version, rule.host):
            fits = {Verdict.OK: "fits", Verdict.MISMATCH: "does not fit"}.get(rule.verdict, "may not fit")
            bounds = ",".join(map(str, rule.host))
            fix = "" if rule.verdict is Verdict.OK else f"install a version outside {bounds}, or use another image"
            evidence = f"the team's own line at {rule.source}: {rule.reason}"
            return Finding.of(
                "team-rule", rule.verdict, f"{software} {fits} its version {version}", evidence=evidence, fix=fix
            )
    return None


def _is_in_series(release: str, series: str) -> bool:
    if numbers(release) and numbers(series):
        return in_series(numbers(release), numbers(series))
    return f"{release}.".lower().replace("-", ".").startswith(f"{series}.".lower().replace("-", "."))


def _unmet_devices(needs: Needs, host: Host) -> Iterator[Finding]:
    if needs.devices and host.devices is None:
        reason = f"its number of devices is unknown, and the job needs {needs.devices}"
        yield Finding.of("devices", Verdict.UNKNOWN, reason, fix=RECORD_IT)
    elif needs.devices and host.devices is not None and host.devices < needs.devices:
        reason = f"the job needs {needs.devices} devices, and it has {host.devices}"
        fix = "send the job to a larger runner, or lower `devices`"
        facts = {"subject": "devices", "expected": str(needs.devices), "actual": str(host.devices)}
        yield Finding.of("devices", Verdict.MISMATCH, reason, fix, **facts)
    if needs.model:
        is_same = same_model(host.kind, needs.model, host.model) if host.model else None
        reason = f"the job needs the model {needs.model}, and its own is {host.model or 'unknown'}"
        if is_same is None:
            fix = "write its full name in its runner file, or ask only for what its name tells"
            yield Finding.of("model", Verdict.UNKNOWN, reason, fix=fix if host.model else RECORD_IT)
        elif not is_same:
            fix = "send the job to such a runner, or change `model`"
            yield Finding.of(
                "model", Verdict.MISMATCH, reason, fix, subject="model", expected=needs.model, actual=host.model
            )


def _unmet_requirement(field: str, bounds: Sequence[Bound], host: Host) -> Iterator[Finding]:
    if not bounds:
        return
    rules = VENDORS[host.kind].rules
    version = rules.comparable(field, getattr(host, field))
    # A pin may be pasted with its hash, which the host's version has lost.
    plain = [Bound(bound.operator, rules.comparable(field, bound.version) or bound.version) for bound in bounds]
    is_met = satisfies(version, plain) if version else None
    wanted = ",".join(map(str, bounds))
    reason = f"the job requires {field} {wanted}, and its own is {version or 'unknown'}"
    if is_met is None:
        fix = "these versions have no order; pin one with ==" if version else RECORD_IT
        yield Finding.of("requires", Verdict.UNKNOWN, reason, fix=fix)
    elif not is_met:
        fix, evidence = f"install {field} {wanted}", "the target's `requires`"
        yield Finding.of(
            "requires", Verdict.MISMATCH, reason, fix, evidence=evidence, subject=field, expected=wanted, actual=version
        )


def _words(model: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", model[:200].lower()) if word not in _BRANDS]


def _is_within(part: list[str], whole: list[str]) -> bool:
    """Says whether one name's words are among another's. Spaces do not count: `RTX4090` is within `RTX 4090 D`."""
    runs = {"".join(whole[start : start + length]) for start in range(len(whole)) for length in (1, 2, 3)}
    return bool(part) and (runs.issuperset(part) or "".join(part) in runs)
