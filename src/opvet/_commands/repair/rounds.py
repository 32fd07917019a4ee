"""Rewriting what fails in a model and checking the result, again and again."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import _models as models
from ..._diagnose.finding import Finding
from ..._diagnose.locate import Search, Site
from ..._dialects import Model, dialect
from ..._judge import Outcome, Verdict
from ..._remedy.sites import Clinic
from ..._session.session import Session
from ..verify import examine
from ..verify.whole import Whole
from .files import Editor, save

_ROUNDS = 4  # a rewrite may uncover a fault, or meet one together with its neighbours
_DIAGNOSIS_SHARE = 0.2  # of the time that is left: a trigger helps to choose a remedy, but fixes nothing
_SEARCH_SECONDS = 300.0  # for one place
_FEW_NODES = 12


@dataclass
class Rewrite:
    """A remedy that was applied, as `report.json` has it."""

    finding: str
    remedy: str
    across_trigger: bool  # whether it passed across the finding's trigger, or only at these nodes
    nodes: list[str] = field(default_factory=list)
    cases: int = 0
    seconds: float = 0.0  # of the rewritten nodes, run alone
    plain_seconds: float = 0.0  # of the same as they were; 0 if they do not run


@dataclass(frozen=True)
class Version:
    """The model as given, or after a round, with what checking it showed."""

    path: Path
    model: Model
    search: Search
    entire: Whole

    @property
    def whole(self) -> Outcome:
        """Of the file as it is."""
        return self.entire.as_given

    @property
    def request(self) -> Mapping[str, Any]:
        """That which has the backend run it."""
        program = self.model.program
        return self.model.original or dialect(program.dialect).encode(program, None)


class Rounds:
    """Making it checks the model as it was given."""

    def __init__(
        self, session: Session, editor: type[Editor], path: Path, model: Model, allowed: Collection[str]
    ) -> None:
        self.session, self.editor, self._allowed = session, editor, allowed
        self.original = self.latest = self._examined(path, model)
        self.rewrites: dict[tuple[str, str], Rewrite] = {}
        self.done = 0
        self._untreated: dict[tuple[str, ...], str] = {}  # why, by a site's nodes
        self._clinics: dict[str, Clinic] = {}

    def rewrite(self, scratch: Path, name: str, inputs: Any, dims: Mapping[str, int]) -> bool:
        """Rewrite what fails in the latest version, and check the result. False if nothing was rewritten."""
        session, latest = self.session, self.latest
        sites = [site for site in latest.search.sites if site.nodes not in self._untreated]
        if not sites or self.done == _ROUNDS:
            return False
        editor = self.open_latest()
        changed: set[str] = set()
        for done, site in enumerate(sites):
            session.progress("searching for remedies", done, len(sites))
            if changed.isdisjoint(site.nodes):  # otherwise the next round sees whether it still fails
                changed.update(self._treat(editor, site))
        if not changed:
            return False
        self.done += 1
        path = scratch / str(self.done) / name
        save(editor, path)
        session.progress("loading the repaired model")
        given = inputs if editor.inputs is None else editor.inputs
        model = models.load(path, given, dims, session.settings.seed, latest.model.program.dialect)
        findings = session.finding_set.findings
        session.summary.clear()
        self.latest = self._examined(path, model)
        for finding in findings:  # these speak of the model as it was given
            session.finding_set.amend(finding.id, reaches_output=finding.reaches_output)
        return True

    def open_latest(self) -> Editor:
        return self.editor(self.latest.path, self.latest.model, self.latest.search.parts.trace)

    def why_left(self, site: Site) -> str:
        return self._untreated.get(site.nodes, f"it still fails after {_ROUNDS} rounds of rewriting")

    def _examined(self, path: Path, model: Model) -> Version:
        others = models.other_outputs(path, model.program)
        return Version(path, model, *examine(self.session, model, others, self._allowed, _DIAGNOSIS_SHARE))

    def _finding_of(self, site: Site) -> Finding | None:
        findings = [each for each in self.session.finding_set.findings if set(site.nodes) <= set(each.nodes)]
        return min(
            findings, key=lambda each: not set(each.program.ops) <= set(site.program.ops), default=None
        )

    def _treat(self, editor: Editor, site: Site) -> Sequence[str]:
        """The names of the nodes that were rewritten."""
        finding, session = self._finding_of(site), self.session
        name = finding.id if finding else ""
        pressing = session.settings.strict or site.outcome.verdict is not Verdict.IMPRECISE
        if not pressing and len(site.nodes) > _FEW_NODES:
            self._untreated[site.nodes] = "digits lost over so many nodes are treated only under --strict"
            return ()
        if name not in self._clinics:
            self._clinics[name] = Clinic(session.checker, editor.remedies, finding, session.settings.seed)
        place = editor.generalised(site.program)
        treatment = self._clinics[name].treat(place, _SEARCH_SECONDS if pressing else _SEARCH_SECONDS / 10)
        cure = treatment.search.cure
        if cure is None:
            self._untreated[site.nodes] = treatment.why_not
            return ()
        after = cure.remedy.rewrite(place, range(len(place.nodes)))
        assert after
        editor.replace(place, after)
        rewrite = Rewrite(name, cure.remedy.name, treatment.general)
        rewrite = self.rewrites.setdefault((name, cure.remedy.name), rewrite)
        changed = [node.name for node in place.nodes if node not in after.nodes]
        rewrite.nodes += changed
        rewrite.cases += cure.cases
        rewrite.seconds += cure.seconds
        rewrite.plain_seconds += cure.plain_seconds or 0.0
        return changed
