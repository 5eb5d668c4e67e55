"""Plans an upgrade of runners: what a version would change, and which one would serve all their images."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.findings import Finding, Verdict, worst
from ci_matrix.core.versions import numbers
from ci_matrix.core.words import name_some
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.workflows.requirements import Requirement


@dataclass(frozen=True)
class Upgrade:
    """The versions that a host would get. What is None stays as it is."""

    driver: str | None = None
    firmware: str | None = None

    def __str__(self) -> str:
        if self.driver == self.firmware:
            return f"driver and firmware {self.driver}"
        return " and ".join(f"{field} {version}" for field, version in self._versions.items())

    @property
    def _versions(self) -> dict[str, str]:
        return {field: version for field, version in vars(self).items() if version is not None}

    def on(self, host: Host) -> Upgrade:
        """Returns it as a host would get it. A driver and firmware that have one number move together."""
        rules = VENDORS[host.kind].rules
        driver, firmware = rules.comparable("driver", host.driver), rules.comparable("firmware", host.firmware)
        if driver and driver == firmware:
            return Upgrade(self.driver or self.firmware, self.firmware or self.driver)
        return self

    def applied_to(self, host: Host) -> Host:
        whole = self.on(host)
        return replace(host, driver=whole.driver or host.driver, firmware=whole.firmware or host.firmware)

    def kinds_meant(self, hosts: Sequence[Host]) -> set[str]:
        """Returns the vendor that it is for: in a mixed fleet, that whose own versions are nearest to it."""
        distances: dict[str, float] = {}
        problems = []
        for kind in dict.fromkeys(host.kind for host in hosts):
            if problem := self._problem(kind):
                problems.append(problem)
            else:
                distances[kind] = self._distance(kind, [host for host in hosts if host.kind == kind])
        if not distances:
            raise BadInputError(*problems)
        return {kind for kind, distance in distances.items() if distance == min(distances.values())}

    def _problem(self, kind: str) -> Problem | None:
        for field, version in self._versions.items():
            try:
                VENDORS[kind].rules.check_version(field, version)
            except ValueError as error:
                return Problem.from_error(error, f"--{field}")
        return None

    def _distance(self, kind: str, hosts: Sequence[Host]) -> float:
        field, version = next(iter(self._versions.items()))
        known = [*VENDORS[kind].known_drivers, *(getattr(host, field) or "" for host in hosts)]
        return min(
            (abs(ours - its) for ours in _major(version) for each in known for its in _major(each)), default=math.inf
        )


def effects(
    upgrade: Upgrade, host: Host, requirements: Sequence[Requirement], team_rules: Sequence[TeamRule]
) -> Iterator[tuple[Requirement | None, Finding]]:
    """Says what the upgrade would unblock and break. It unblocks nothing of which it cannot then be told."""
    upgraded, version, is_neutral = upgrade.applied_to(host), upgrade.on(host), True
    for requirement in requirements:
        before, after = (_verdict(requirement, each, team_rules) for each in (host, upgraded))
        what = requirement.software or "what it runs"
        if before is Verdict.MISMATCH and after in (Verdict.OK, Verdict.WARN):
            caveat = ", with a warning" if after is Verdict.WARN else ""
            yield requirement, Finding.of("upgrade-unblocks", Verdict.OK, f"{version} would unblock {what}{caveat}")
        elif before is not Verdict.MISMATCH and after is Verdict.MISMATCH:
            fix = "move that job to another runner or release first, or choose another version"
            yield requirement, Finding.of("upgrade-breaks", Verdict.MISMATCH, f"{version} would break {what}", fix)
        elif before is Verdict.OK and after is not Verdict.OK:
            fix = "try it on one runner first"
            yield requirement, Finding.of("upgrade-breaks", Verdict.WARN, f"{version} may break {what}", fix)
        elif before is Verdict.WARN and after is Verdict.OK:
            yield requirement, Finding.of("upgrade-unblocks", Verdict.OK, f"{version} would end the doubt about {what}")
        else:
            continue
        is_neutral = False
    if requirements and is_neutral:
        yield None, Finding.of("upgrade-neutral", Verdict.OK, f"{version} is not known to unblock or break anything")


def advice_for_all(host: Host, requirements: Sequence[Requirement], team_rules: Sequence[TeamRule]) -> str:
    """Names the lowest version that serves all that a host is sent, or says that none does.

    Returns nothing where a mismatch's own fix says all, as for a single image.
    """
    versioned = (each for each in requirements if _depends_on_version(each, host))
    own = list({(each.software, each.driver, each.firmware): each for each in versioned}.values())
    candidates = _candidates(host, own, team_rules) if len(own) > 1 else []
    verdicts = {each: [_verdict(one, each.applied_to(host), team_rules) for one in own] for each in candidates}
    if not verdicts:
        return ""
    everything = f"everything that it is sent ({_listed(own)})"
    possible = [each for each in candidates if Verdict.MISMATCH not in verdicts[each]]
    if not possible:
        return f"no one version serves {everything}, so these need separate runners"
    best = max(possible, key=lambda each: verdicts[each].count(Verdict.OK))
    if doubted := [one for one, verdict in zip(own, verdicts[best], strict=True) if verdict is not Verdict.OK]:
        nearest = f"{best.on(host)} is nearest, with {_listed(doubted)} in doubt"
        return f"no one version is known to serve {everything}: {nearest}"
    return f"{best.on(host)} would serve {everything}"


def _depends_on_version(requirement: Requirement, host: Host) -> bool:
    software = requirement.software
    if software and software.kind != host.kind:
        return False
    return bool((software and software.release) or requirement.driver or requirement.firmware)


def _candidates(host: Host, requirements: Sequence[Requirement], team_rules: Sequence[TeamRule]) -> list[Upgrade]:
    """Returns the versions that the vendor's data, the targets or the team's rules name, lowest first."""
    vendor = VENDORS[host.kind]
    bounds = [bound for requirement in requirements for bound in requirement.driver]
    bounds += [bound for rule in team_rules if rule.software.kind == host.kind for bound in rule.host]
    named = dict.fromkeys([*vendor.known_drivers, *(bound.version.removesuffix(".*") for bound in bounds)])
    drivers = sorted((each for each in named if vendor.rules.comparable("driver", each)), key=numbers)
    pinned = (bound.version.removesuffix(".*") for one in requirements for bound in one.firmware)
    firmwares = [None, *dict.fromkeys(pinned)]
    alone = [Upgrade(driver, firmware) for firmware in firmwares for driver in drivers]
    # Firmware that is numbered like the drivers may have to catch up with them.
    is_numbered_alike = set(_major(host.firmware or "")) & {major for each in drivers for major in _major(each)}
    return alone + [Upgrade(driver, driver) for driver in drivers if is_numbered_alike]


def _verdict(requirement: Requirement, host: Host, team_rules: Sequence[TeamRule]) -> Verdict:
    return worst(finding.verdict for finding in requirement.judge(host, team_rules))


def _major(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"^\D?(\d{1,9})(?:\.|$)", version)]


def _listed(requirements: Sequence[Requirement]) -> str:
    return name_some(list(dict.fromkeys(str(one.software or "a pinned version") for one in requirements)), most=5)
