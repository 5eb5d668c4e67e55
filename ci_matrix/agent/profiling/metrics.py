"""Reads training metrics from a command's output.

Trainers agree on little but the words, so a line is read as names with values, whatever stands between them.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from ci_matrix.core.escape import strip_ansi

_IS = r"""['"]? {0,3}[:=] {0,12}['"]?"""
_VALUE = r"(?:tensor\(\[?)?([-+]?(?:\d{1,20}(?:,\d{3}){0,5}(?:\.\d{1,20})?(?:e[-+]?\d{1,3})?|(?:nan|inf(?:inity)?)\b))"
# These are matched against a line in lower case.
_LOSS = re.compile(rf"(?<![\w/.-])(train(?:ing)?[_/ ]|lm_|total_)?loss(?:{_IS}| is | {{1,12}}){_VALUE}")
_STEP = re.compile(rf"\b(?:global[_ ])?(?:steps?|iter(?:ation)?)(?:{_IS}| {{1,12}})\[? {{0,9}}(\d{{1,12}})\b(?!\.\d)")
_PROGRESS = re.compile(r"\bepoch\b|\b(?:it/s|s/it|m?s/step)\b")
_FIELDS = {
    name: re.compile(rf"\b(?:{words}){_IS}{_VALUE}{unit}")
    for name, words, unit in (
        ("grad_norm", "grad[_ ]norm", ""),
        ("memory_gib", "memory", " ?gib"),
        ("tokens_per_second", "[tw]ps|tokens_per_second(?:_per_gpu)?", ""),
        ("tflops", "tflops", ""),
        ("mfu_percent", "mfu", "%"),
    )
}
# What stands before a loss that is not the training's own: an evaluation's, a record low, or a test's parameter.
_OTHER_LOSS = re.compile(
    r"\b(?:val|valid|validat(?:e|ion|ing)|eval|evaluat(?:e|ion|ing))\b(?![/.-])|\btest(?:ing)?[ :]"
    r"|\b(?:best|min|lowest|initial|expected) $|\.py::\S{0,300}$"
)
_RANK_LAG = 2  # steps; a line from further back begins another run
# How well a line says where in the training it stands.
_BY_NOTHING, _BY_EPOCH, _BY_STEP = range(3)


@dataclass
class Metrics:
    """Keeps the last training step in all the output that it has been given."""

    last: dict[str, float] = field(default_factory=dict)
    first_bad: dict[str, float] | None = None  # the first step whose loss was not finite
    _placed: int = _BY_NOTHING  # of the best line so far
    _is_settled: bool = False  # a run has ended with nan or inf, so later ones are not read

    @property
    def finite(self) -> dict[str, float]:
        return {name: value for name, value in self.last.items() if math.isfinite(value)}

    @property
    def non_finite(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.last.items() if not math.isfinite(value)}

    def read(self, text: str) -> Metrics:
        """Reads more output, in whole lines."""
        for line in text.lower().splitlines():
            found = _training_line(line) if "loss" in line and not self._is_settled else None
            if found:
                self._take(*found)
        return self

    def _take(self, step: dict[str, float], placed: int) -> None:
        """Keeps a line's metrics if they are of a later step, or adds them to those of the same step.

        Neither another rank, a closing average nor a later run hides a loss that ended as nan or inf.
        """
        is_bad, has_diverged = _has_diverged(step), _has_diverged(self.last)
        if not is_bad and placed < (self._placed if self.last else _BY_EPOCH):
            return
        ahead = step["step"] - self.last["step"] if "step" in step and "step" in self.last else 1
        is_another_run = ahead < -_RANK_LAG
        self._placed, self._is_settled = max(placed, self._placed), has_diverged and is_another_run
        if self._is_settled:
            return
        if is_bad and not self.first_bad:
            self.first_bad = step
        if ahead > 0 or is_another_run:
            self.last = step
        elif ahead == 0 and not has_diverged:
            self.last = {**self.last, **step}


def divergence(metrics: Metrics) -> str | None:
    """Returns a warning if the loss was ever nan or inf."""

    def at(values: dict[str, float], otherwise: str) -> str:
        return f"at step {values['step']}" if "step" in values else otherwise

    first, end, bad = metrics.first_bad, at(metrics.last, "at the end"), metrics.non_finite
    if first and "loss" in bad:
        since = f" It was first not finite at step {first['step']}." if "step" in first else ""
        return f"The loss is {bad['loss']} {end}.{since}"
    if first:
        return f"The loss was not finite {at(first, 'earlier')}, though it is {end}."
    if "grad_norm" in bad and metrics.last["loss"] == 0:
        return f"The loss is 0 and the gradient norm {bad['grad_norm']} {end}, which is how Transformers shows nan."
    return None


def _has_diverged(step: dict[str, float]) -> bool:
    return not math.isfinite(step.get("loss", 0))


def _training_line(line: str) -> tuple[dict[str, float], int] | None:
    """Returns a line's metrics, without those that are `N/A`, and how well it is placed."""
    line = strip_ansi(line[-2000:])
    for loss in _LOSS.finditer(line):
        before = line[: loss.start()].rpartition(" - ")[2]  # a logger's name says nothing of the loss
        if loss[1] or not _OTHER_LOSS.search(before):
            break
    else:
        return None
    step = _STEP.search(line)
    matches = {name: pattern.search(line) for name, pattern in _FIELDS.items()}
    found = {"loss": loss[2], **{name: match[1] for name, match in matches.items() if match}}
    values = {name: float(text.replace(",", "")) for name, text in found.items()}
    if step:
        return {"step": int(step[1]), **values}, _BY_STEP
    is_average = "train_runtime" in line  # Transformers ends with the mean of the whole run
    return values, _BY_EPOCH if _PROGRESS.search(line) and not is_average else _BY_NOTHING
