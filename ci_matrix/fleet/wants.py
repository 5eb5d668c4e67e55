"""What a job asks of a runner, and the one way in which every command judges it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.software.installs import Install
from ci_matrix.vendors.fit import judge_fit, judge_image_settings
from ci_matrix.vendors.model import Host, Needs, Software, TeamRule
from ci_matrix.workflows.analyser import Site
from ci_matrix.workflows.places import Place


@dataclass(frozen=True)
class Want:
    """An image, a wheel or bare software that a runner may be asked to run."""

    needs: Needs
    image: str | None  # None for a wheel; for an image that the repository builds, its base
    place: Node | Place | None = field(default=None, compare=False)
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)  # the image's, if inspected
    wheel: Install | None = None
    doubt: str | None = None  # why it may not be what runs
    may_be_untold: bool = False  # something else tells the job's release
    silenced_at: Place | None = None  # its line, if that has a comment that can silence findings

    @property
    def title(self) -> str:
        if self.wheel:
            return f"the wheel {self.wheel.typed}"
        return f"the image {self.image}" if self.image else ""

    @property
    def software(self) -> Software | None:
        return self.needs.software

    def as_inspected(self, found: Software | None, settings: Mapping[str, str]) -> Want:
        """Returns it with what the registry says is in its image, which wins over what the name says."""
        software = found if found and (found.release or not self.software) else self.software
        return replace(self, needs=replace(self.needs, software=software), environment=settings)

    @property
    def has_release(self) -> bool:
        return bool(self.needs.software and self.needs.software.release)

    @property
    def unpinned(self) -> Finding | None:
        """The warning for a torch that follows PyPI. It holds on any runner."""
        if not (self.wheel and self.wheel.is_unpinned):
            return None
        message = f"{self.wheel.typed} is not pinned, so the CUDA release that it brings can change any night"
        fix = "pin its version, or name the build with --index-url https://download.pytorch.org/whl/cuXYZ"
        evidence = (
            "PyPI's torch moves to a newer CUDA with some releases, and the runner's driver may be too old for it"
        )
        return Finding.of("unpinned-torch", Verdict.WARN, message, fix, evidence=evidence)

    def judge(self, host: Host, team_rules: Sequence[TeamRule]) -> list[Finding]:
        """Software that may not be what runs never gives worse than a warning."""
        found = judge_fit(self.needs, host, team_rules)
        if found[0].rule != "team-rule":
            found = [*found, *judge_image_settings(self.environment, host)]
        if found[0].rule == "unknown-software" and (self.unpinned or self.may_be_untold):
            found = [*filter(None, [self.unpinned]), *found[1:]]
        return [
            each.with_verdict(Verdict.WARN, message=f"{each.message}; but {self.doubt}")
            if self.doubt and each.verdict is Verdict.MISMATCH
            else each
            for each in found
            if not (self.silenced_at and self.silenced_at.ignores(each.rule))
        ]


def wants_of(site: Site) -> tuple[Want, ...]:
    """A wheel brings its own runtime, so the release of the image around it need not be known."""
    is_told = any(use.wheel and (use.has_release or use.wheel.is_unpinned) for use in site.uses)
    return tuple(
        Want(
            Needs(use.software),
            use.image,
            use.place,
            wheel=use.wheel,
            doubt=use.doubt,
            may_be_untold=is_told and not (use.wheel or use.has_release),
            silenced_at=use.place if use.place.has_comment else None,
        )
        for use in site.uses
    )
