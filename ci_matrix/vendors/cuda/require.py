"""An image's `NVIDIA_REQUIRE_*` variables, as libnvidia-container evaluates them before it starts a container.

Space is OR and comma is AND. A term that the runner file cannot settle is None, and so may the whole be.
"""

from __future__ import annotations

import re
from typing import Mapping

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import Bound, parse_version
from ci_matrix.vendors.cuda.architecture import capability_of
from ci_matrix.vendors.cuda.judging import RULES, is_model, newest_release_for
from ci_matrix.vendors.model import Host

_TERM = re.compile(r"([A-Za-z]{1,20})(!=|<=|>=|=|<|>)(.{1,80})")
_TRUE = ("1", "t", "T", "true", "True", "TRUE")  # Go's ParseBool
_EVIDENCE = "the NVIDIA container runtime refuses to start such an image; hosts that use CDI may not check"


class _InvalidTermError(Exception):
    pass


def judge_requirements(environment: Mapping[str, str], host: Host) -> list[Finding]:
    """Only those that fail: passing proves little, as NGC's images say `cuda>=9.0` whatever they hold."""
    driver = RULES.comparable("driver", host.driver)
    if not driver or environment.get("NVIDIA_DISABLE_REQUIRE") in _TRUE:
        return []
    facts = {"cuda": newest_release_for(driver), "driver": driver, "arch": capability_of(host)}
    judgements = []
    for name, text in _requirements(environment).items():
        try:
            is_met = evaluate(text, facts, _brands(host.model))
        except _InvalidTermError as error:
            reason = f"the image's {name} has the term {str(error)[:80]!r}, which the container runtime refuses"
            judgements.append(
                Finding.of("nvidia-require", Verdict.MISMATCH, reason, evidence=_EVIDENCE, fix="correct the image")
            )
            continue
        wanted = f"the image's {name} ({text.split()[0][:80]}, or what else it lists)" if text.split() else ""
        fix = "install a driver that it lists, or set NVIDIA_DISABLE_REQUIRE=1 in the container"
        if is_met is False:
            reason = f"its driver {driver} does not meet {wanted}"
            judgements.append(
                Finding.of(
                    "nvidia-require", Verdict.MISMATCH, reason, fix, evidence=_EVIDENCE, expected=text.split()[0][:80]
                )
            )
        elif is_met is None:
            reason = f"whether it meets {wanted} depends on what its runner file does not say"
            judgements.append(Finding.of("nvidia-require", Verdict.UNKNOWN, reason, fix="record its `model`"))
    return judgements


def evaluate(text: str, facts: Mapping[str, str | None], brands: tuple[str, ...]) -> bool | None:
    """`brands` are those that the GPU may have; none if it is not known."""
    answers = {_evaluate_as(text, facts, brand) for brand in brands or (None,)}
    return answers.pop() if len(answers) == 1 else None


def _evaluate_as(text: str, facts: Mapping[str, str | None], brand: str | None) -> bool | None:
    answer: bool | None = not text.split()
    for group in text.split():
        holds: bool | None = True
        for term in filter(None, group.split(",")):
            value = _term(term, facts, brand)
            if value is False:
                holds = False
                break
            holds = holds and value
        if holds:
            return True
        if holds is None:
            answer = None
    return answer


def _term(term: str, facts: Mapping[str, str | None], brand: str | None) -> bool | None:
    match = _TERM.fullmatch(term)
    key, sign, wanted = (match[1].lower(), match[2], match[3]) if match else ("", "", "")
    if key == "brand" and sign in ("=", "!="):
        return None if brand is None else (brand == wanted.lower()) == (sign == "=")
    if key not in facts or not parse_version(wanted):
        raise _InvalidTermError(term)
    fact = facts[key]
    return Bound("==" if sign == "=" else sign, wanted).admits(fact) if fact else None


def _requirements(environment: Mapping[str, str]) -> dict[str, str]:
    found = {
        name: text
        for name, text in environment.items()
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    }
    version = re.match(r"\d{1,2}\.\d{1,2}", environment.get("CUDA_VERSION", ""))
    if version and "NVIDIA_REQUIRE_CUDA" not in found:
        found["CUDA_VERSION"] = f"cuda>={version[0]}"
    return found


def _brands(model: str | None) -> tuple[str, ...]:
    """How NVML's brands map to these names is not documented, so each likely one must give the same answer."""
    forward = RULES.compatibility["forward"]
    if is_model(model, forward["has"]):
        return ("nvidia", "tesla")
    if is_model(model, "titan"):
        return ("titan", "titanrtx")
    return ("geforce", "geforcertx") if is_model(model, forward["lacks"]) else ()
