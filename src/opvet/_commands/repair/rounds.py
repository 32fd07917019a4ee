"""The rounds of a repair. Each rewrites the nodes that fail, saves the model, and verifies it again."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ... import _models as models
from ..._diagnose.finding import Finding
from ..._diagnose.locate import Locator, Site
from ..._dialects import Model
from ..._judge import Outcome, Verdict
from ..._remedy.sites import SiteSearch
from ..._session.session import Session
from ..verify import examine
from ..verify.notices import needs_more_time
from ..verify.precision import PrecisionStage, request_of
from ..verify.whole import Whole
from .files import Editor, save
from .precision import KeptWide, PrecisionRepair

_ROUNDS = 4  # a rewrite may uncover a fault, or meet one together with its neighbours
_DIAGNOSIS_SHARE = 0.2  # of the time that is left: a trigger helps to choose a remedy, but fixes nothing
_SEARCH_SECONDS = 300.0  # for one place; and without `--time`, for all the searches that find nothing
_FEW_NODES = 12


@dataclass
class AppliedRemedy:
    """A remedy that was applied, as `report.json` has it."""

    finding: str
    remedy: str
    across_trigger: bool  # whether it passed across the finding's trigger, or only at these nodes
    nodes: list[str] = field(default_factory=list)
    cases: int = 0
    seconds: float = 0.0  # of the rewritten nodes, run alone
    plain_seconds: float = 0.0  # of those nodes before the rewrite; 0 if they did not run


@dataclass(frozen=True)
class CheckedModel:
    """The original model or the result of a round, with what verifying it showed."""

    path: Path
    model: Model
    locator: Locator
    entire: Whole

    @property
    def whole(self) -> Outcome:
        """The outcome of running the whole file."""
        return self.entire.as_given

    @property
    def request(self) -> Mapping[str, Any]:
        """The request that makes a worker run the file."""
        return request_of(self.model)


class RepairRounds:
    """The state of a repair. Call `keep_wide` and then `rewrite`, each for as long as it returns True."""

    def __init__(
        self,
        session: Session,
        editor: type[Editor],
        path: Path,
        model: Model,
        allowed: Collection[str],
        precision: PrecisionStage,
    ) -> None:
        self.session, self.editor, self._allowed = session, editor, allowed
        self.precision = precision
        self.given = model
        self._start = path, model  # as given, or with the nodes that were kept wide
        self._calls_assessed = 0
        self.kept_wide: KeptWide | None = None
        self.rewrites: dict[tuple[str, str], AppliedRemedy] = {}
        self.done = 0
        self._unfixed: dict[tuple[str, ...], str] = {}  # the reason, by the names of a site's nodes
        self._in_vain = 0.0  # seconds that those have taken
        self._searches: dict[str, SiteSearch] = {}

    @cached_property
    def original(self) -> CheckedModel:
        """The model whose results every rewrite must keep. It is verified when it is first asked for."""
        self.session.summary.clear()
        return self._examined(*self._start)

    @cached_property
    def latest(self) -> CheckedModel:
        return self.original

    def keep_wide(self, scratch: Path, name: str, inputs: Any, dims: models.Dims) -> bool:
        """Take back the roundings that ruin the outputs of the next call. Returns False after the last.

        This comes first, since it changes which kernels run, and needs no check of each node.
        """
        (path, model), number = self._start, self._calls_assessed
        if number > len(model.later):
            return False
        self._calls_assessed += 1
        assessment = self.precision.check_alone((model, *model.later)[number], number)
        if assessment and (assessment.faults or assessment.avoided):
            target = scratch / f"wide {number}" / name
            editor = partial(self.editor, path, model, assessment.study.roundings.trace)
            if kept := PrecisionRepair(self.precision, path, editor).write(target):
                self.kept_wide, self.done = kept.following(self.kept_wide), 1
                self._start = target, self._loaded(target, editor(), model, inputs, dims)
        return True

    def rewrite(self, scratch: Path, name: str, inputs: Any, dims: models.Dims) -> bool:
        """Do one round on the latest model. Returns False if nothing was rewritten."""
        session, latest = self.session, self.latest
        sites = [site for site in latest.locator.sites if site.nodes not in self._unfixed]
        if not sites or self.done >= _ROUNDS + bool(self.kept_wide):
            return False
        editor = self.open_latest()
        changed: set[str] = set()
        for done, site in enumerate(sites):
            session.progress("searching for remedies", done, len(sites))
            if changed.isdisjoint(site.nodes):  # otherwise the next round sees whether it still fails
                changed.update(self._fix(editor, site))
        if not changed:
            return False
        self.done += 1
        path = scratch / str(self.done) / name
        save(editor, path)
        model = self._loaded(path, editor, latest.model, inputs, dims)
        findings = session.finding_set.findings
        session.summary.clear()
        self.latest = self._examined(path, model)
        for finding in findings:  # these speak of the model as it was given
            session.finding_set.amend(finding.id, reaches_output=finding.reaches_output)
        return True

    def _loaded(self, path: Path, editor: Editor, before: Model, inputs: Any, dims: models.Dims) -> Model:
        self.session.progress("loading the repaired model")
        given = inputs if editor.inputs is None or before.later else editor.inputs
        return models.load(path, given, dims, self.session.settings.seed, before.program.dialect)

    def open_latest(self) -> Editor:
        return self.editor(self.latest.path, self.latest.model, self.latest.locator.parts.trace)

    def why_left(self, site: Site) -> str:
        """Why a site still fails, for the summary."""
        return self._unfixed.get(site.nodes, f"it still fails after {_ROUNDS} rounds of rewriting")

    def _examined(self, path: Path, model: Model) -> CheckedModel:
        others = models.other_outputs(path, model.program)
        return CheckedModel(
            path,
            model,
            *examine(self.session, model, others, self._allowed, self.precision, _DIAGNOSIS_SHARE),
        )

    def _finding_of(self, site: Site) -> Finding | None:
        findings = [each for each in self.session.finding_set.findings if set(site.nodes) <= set(each.nodes)]
        return min(
            findings, key=lambda each: not set(each.program.ops) <= set(site.program.ops), default=None
        )

    def _fix(self, editor: Editor, site: Site) -> Sequence[str]:
        """Find a remedy for a site, and apply it. Returns the names of the nodes that were rewritten."""
        finding, session = self._finding_of(site), self.session
        name = finding.id if finding else ""
        pressing = session.settings.strict or site.outcome.verdict is not Verdict.IMPRECISE
        if not pressing and len(site.nodes) > _FEW_NODES:
            self._unfixed[site.nodes] = "digits lost over so many nodes are treated only under --strict"
            return ()
        if site.program.earlier:
            self._unfixed[site.nodes] = (
                "it fails only after an earlier call, which no rewrite is known to cure"
            )
            return ()
        if name not in self._searches:
            self._searches[name] = SiteSearch(
                session.checker, editor.remedies, finding, session.settings.seed
            )
        place = editor.in_context(site.program)
        seconds, began = _SEARCH_SECONDS / 10, time.monotonic()
        if pressing:
            seconds = max(_SEARCH_SECONDS - (0 if session.settings.seconds else self._in_vain), seconds)
        found = self._searches[name].find(place, seconds)
        accepted = found.search.accepted
        if accepted is None:
            self._in_vain += time.monotonic() - began
            if pressing and seconds < min(time.monotonic() - began, _SEARCH_SECONDS):
                needs_more_time(session, "a longer search for remedies")
            self._unfixed[site.nodes] = found.why_not
            return ()
        after = accepted.remedy.rewrite(place, range(len(place.nodes)))
        assert after
        editor.replace(place, after)
        rewrite = AppliedRemedy(name, accepted.remedy.name, found.general)
        rewrite = self.rewrites.setdefault((name, accepted.remedy.name), rewrite)
        changed = [node.name for node in place.nodes if node not in after.nodes]
        rewrite.nodes += changed
        rewrite.cases += accepted.cases
        rewrite.seconds += accepted.seconds
        rewrite.plain_seconds += accepted.plain_seconds or 0.0
        return changed
