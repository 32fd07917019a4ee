"""`repair`: rewrite the faulty nodes of a model, and show that the result is right on the backend."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from ..._backends import Died, Hung
from ..._check import OutOfTime
from ..._dialects import Model, dialect
from ..._errors import UsageError
from ..._finding import Finding
from ..._judge import Outcome, Verdict
from ..._locate import Search, Site
from ..._program import Program
from ..._program.cut import Trace
from ..._remedy.partition import operators_to_keep
from ..._remedy.search import Remedy
from ..._remedy.sites import Clinic
from ..._report.record import Report
from ..._report.text import counted
from .. import models
from ..models.files import check_readable
from ..session import Session, Settings
from ..verify import examine

_EDITORS = {".onnx": "..._remedy.onnx.editor", ".pt2": "..._remedy.aten.editor"}
_ROUNDS = 4  # a rewrite may uncover a fault, or meet one together with its neighbours
_SEARCH_SECONDS = 300.0  # for one place
_FEW_NODES = 12
_TIMING_SECONDS = 1.0
_MOST_REPEATS = 30


class Editor(Protocol):
    """A kind of model file, open for one round of rewriting."""

    remedies: Sequence[Remedy]
    inputs: Any  # for `models.load`, so that the saved file gets those that the model had

    def __init__(self, path: Path, model: Model, trace: Trace) -> None: ...

    @staticmethod
    def sources(path: Path) -> list[Path]:
        """Every file that the model at `path` is read from."""

    @staticmethod
    def targets(path: Path) -> list[Path]:
        """Every file that saving at `path` may write, side by side, with `path` last."""

    def generalised(self, case: Program) -> Program:
        """Part of the model, with each extent that other inputs may change marked as dynamic."""

    def replace(self, before: Program, after: Program) -> None:
        """Put a remedy's rewrite of a part in its place."""

    def save(self, path: Path) -> None: ...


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
class _Version:
    """The model as given, or after a round, with what checking it showed."""

    path: Path
    model: Model
    search: Search
    whole: Outcome


def repair(model: Path, output: Path, inputs: Any, dims: Mapping[str, int], settings: Settings) -> Report:
    source, target = (Path(os.path.abspath(path.expanduser())) for path in (model, output))
    check_readable(source, "model")
    if source.suffix.lower() not in _EDITORS:
        raise UsageError(
            f"repair rewrites {' and '.join(_EDITORS)} files, and {source.name} is none. For a PyTorch model "
            "in a .py file, run `opvet verify` and then `opvet guard`, or export it with torch.export.save."
        )
    editor: type[Editor] = import_module(_EDITORS[source.suffix.lower()], __package__).Editor
    given = [Path(inputs).expanduser()] if isinstance(inputs, (str, os.PathLike)) else []
    _check_target(source, [*editor.sources(source), *given], editor.targets(target))
    with Session(settings, "repair") as session, tempfile.TemporaryDirectory() as scratch:
        session.details["model"] = {"path": os.fspath(model)}
        session.progress("loading the model")
        loaded = models.load(source, inputs, dims, settings.seed, lambda: session.checker.backend.dialect)
        try:
            job = _Repair(session, editor, _Version(source, loaded, *examine(session, loaded)))
            while job.round(Path(scratch), target.name, inputs, dims):
                pass
            job.deliver(Path(scratch), target, os.fspath(output))
        except (OutOfTime, KeyboardInterrupt):
            session.note(f"The repair was not finished, so {output} was not written.")
            raise
    return session.report


def _check_target(source: Path, sources: Sequence[Path], targets: Sequence[Path]) -> None:
    for target in targets:
        for kept in sources:
            if target.exists() and kept.exists() and target.samefile(kept):
                raise UsageError(
                    f"Writing {target} would replace the input {kept}. Name another file with -o."
                )
        if target.exists() and not target.is_file():
            raise UsageError(f"{target} is no plain file. Name the repaired model's file with -o.")
    target = targets[-1]
    if target.suffix.lower() != source.suffix.lower():
        raise UsageError(
            f"-o {target.name}: the repaired model is a {source.suffix} file too. End its name so."
        )
    nearest = next(folder for folder in target.parents if os.path.lexists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"Cannot write {target}: {nearest} is no folder that you may write to. Change -o.")


class _Repair:
    def __init__(self, session: Session, editor: type[Editor], original: _Version) -> None:
        self.session, self.editor = session, editor
        self.original = self.latest = original
        self.rewrites: dict[tuple[str, str], Rewrite] = {}
        self.untreated: dict[tuple[str, ...], str] = {}  # why, by a site's nodes
        self.clinics: dict[str, Clinic] = {}
        self.rounds = 0
        self.section: dict[str, Any] = {"output": None, "verified": False}
        session.details["repair"] = self.section

    def round(self, scratch: Path, name: str, inputs: Any, dims: Mapping[str, int]) -> bool:
        """Rewrite what fails in the latest version, and check the result. False if nothing was rewritten."""
        session, latest = self.session, self.latest
        sites = [site for site in latest.search.sites if site.nodes not in self.untreated]
        if not sites or self.rounds == _ROUNDS:
            return False
        editor = self.editor(latest.path, latest.model, latest.search.parts.trace)
        changed: set[str] = set()
        for done, site in enumerate(sites):
            session.progress("searching for remedies", done, len(sites))
            if changed.isdisjoint(site.nodes):  # otherwise the next round sees whether it still fails
                changed.update(self._treat(editor, site))
        if not changed:
            return False
        self.rounds += 1
        path = scratch / str(self.rounds) / name
        _save(editor, path)
        session.progress("loading the repaired model")
        given = inputs if editor.inputs is None else editor.inputs
        model = models.load(path, given, dims, session.settings.seed, latest.model.program.dialect)
        known = session.casebook.findings
        session.summary.clear()
        self.latest = _Version(path, model, *examine(session, model))
        for finding in known:  # these speak of the model as it was given
            session.casebook.amend(finding.id, reaches_output=finding.reaches_output)
        return True

    def deliver(self, scratch: Path, target: Path, shown: str) -> None:
        """Judge the latest version, put it in its place if it is any better, and say how things stand."""
        session, latest = self.session, self.latest
        whole = self._against_the_original()
        remaining = self._remaining(whole)
        failing = [
            text for verdict, text in remaining if session.settings.strict or verdict is not Verdict.IMPRECISE
        ]
        self.section.update(
            rewrites=[asdict(rewrite) for rewrite in self.rewrites.values()],
            remaining=[text for _, text in remaining],
            whole={"verdict": str(whole.verdict), "reason": whole.reason},
        )
        if self.rounds:
            session.summary[:] = [
                f"After the repair, {line[0].lower()}{line[1:]}" for line in session.summary
            ]
            session.summary += [_describe(rewrite) for rewrite in self.rewrites.values()]
            self._compare_latency()
        session.summary += [f"Remains: {text}" for _, text in remaining]
        if failing and session.checker.backend.lowers:
            self._advise_on_the_partitioner()
        if not self.rounds:
            if not latest.search.judged or (whole.verdict is Verdict.UNSUPPORTED and not latest.search.sites):
                session.ruling = 3, "The model could not be checked on this backend, and no file was written"
                return
            if failing:
                session.ruling = 1, "Not repaired: no remedy passed, and no file was written"
                return
        path = latest.path
        if not self.rounds:
            _save(self.editor(path, latest.model, latest.search.parts.trace), path := scratch / target.name)
        _install(self.editor.targets(path), self.editor.targets(target))
        self.section.update(output=os.fspath(target), verified=not failing)
        if failing:
            session.ruling = 1, f"Partly repaired: {shown} still has {counted(len(failing), 'fault')}"
            return
        how = "verified" if whole.verdict.judged else "verified node by node, though not as a whole,"
        done = f"Repaired: {shown} was" if self.rounds else f"Nothing was rewritten: {shown} is a copy,"
        session.ruling = 0, f"{done} {how} on this backend"

    def _advise_on_the_partitioner(self) -> None:
        session, latest = self.session, self.latest
        session.progress("searching for operators to keep from the partitioner")
        search = latest.search
        places = [site.program for site in search.sites]
        if latest.whole.verdict is Verdict.UNSUPPORTED:  # the partitioner took what the runtime then refused
            refused = [index for index, verdict in search.alone.items() if verdict is Verdict.UNSUPPORTED]
            kinds = {search.parts.signature([index]): index for index in refused}
            places += filter(None, (search.parts.case([index]) for index in kinds.values()))
        keeping = operators_to_keep(
            session.checker,
            places or [latest.model.program],
            self.original.model.program,
            _request(latest.model),
        )
        if keeping:
            self.section["keep"] = list(keeping.operators)
            which = "The written model" if self.rounds else "The model"
            session.summary += [
                f"{which} is right with --option keep={','.join(keeping.operators)}. In your export script:",
                keeping.partitioner,
            ]

    def _finding_of(self, site: Site) -> Finding | None:
        findings = [each for each in self.session.casebook.findings if set(site.nodes) <= set(each.nodes)]
        return min(
            findings, key=lambda each: not set(each.program.ops) <= set(site.program.ops), default=None
        )

    def _treat(self, editor: Editor, site: Site) -> Sequence[str]:
        """The names of the nodes that were rewritten."""
        finding, session = self._finding_of(site), self.session
        name = finding.id if finding else ""
        pressing = session.settings.strict or site.outcome.verdict is not Verdict.IMPRECISE
        if not pressing and len(site.nodes) > _FEW_NODES:
            self.untreated[site.nodes] = "digits lost over so many nodes are treated only under --strict"
            return ()
        if name not in self.clinics:
            self.clinics[name] = Clinic(session.checker, editor.remedies, finding, session.settings.seed)
        place = editor.generalised(site.program)
        treatment = self.clinics[name].treat(place, _SEARCH_SECONDS if pressing else _SEARCH_SECONDS / 10)
        cure = treatment.search.cure
        if cure is None:
            self.untreated[site.nodes] = treatment.why_not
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

    def _against_the_original(self) -> Outcome:
        """The repaired file's results, held to the reference of the model as it was given."""
        if not self.rounds:
            return self.latest.whole
        self.session.progress("the repaired model against the original")
        program = self.original.model.program
        outcome = self.session.checker.check(program, original=_request(self.latest.model))
        self.session.count(program, outcome)
        return outcome

    def _remaining(self, whole: Outcome) -> list[tuple[Verdict, str]]:
        latest = self.latest
        remaining = [
            (site.outcome.verdict, f"{_listed(site.nodes)}: {site.outcome.verdict}; {self._why(site)}.")
            for site in latest.search.sites
        ]
        for outcome in (whole, latest.whole):
            known = {verdict for verdict, _ in remaining}
            explained = outcome.verdict in known or bool(known - {Verdict.IMPRECISE})
            if outcome.verdict not in (Verdict.OK, Verdict.UNDECIDED) and not explained:
                remaining.append((outcome.verdict, f"the whole model: {outcome.verdict} ({outcome.reason})."))
        return remaining

    def _why(self, site: Site) -> str:
        return self.untreated.get(site.nodes, f"it still fails after {_ROUNDS} rounds of rewriting")

    def _compare_latency(self) -> None:
        """The fastest of some warm runs of each version, taken in turns."""
        if (
            self.original.whole.verdict in (Verdict.CRASH, Verdict.UNSUPPORTED)
            or not self.latest.whole.seconds
        ):
            return
        checker, best = self.session.checker, [float("inf")] * 2
        self.session.progress("timing")
        once = max(self.original.whole.seconds, self.latest.whole.seconds)
        repeats = max(1, min(int(_TIMING_SECONDS / once), _MOST_REPEATS))
        for index in (0, 1, 1, 0):
            case = _request((self.original, self.latest)[index].model)
            seconds = min(
                checker.backend.patience * 10 + 10 * once * repeats, checker.deadline - time.monotonic()
            )
            try:
                reply = checker.worker.ask({"do": "run", "case": case, "repeats": repeats}, seconds)
                best[index] = min(best[index], reply["seconds"])
            except (Died, Hung, KeyError):
                return
        self.section["latency"] = {"original": best[0], "repaired": best[1]}
        change = f"{best[1] / best[0] - 1:+.0%}"
        self.session.summary.append(f"Latency: {_ms(best[0])} before, {_ms(best[1])} after ({change}).")


def _request(model: Model) -> Mapping[str, Any]:
    return model.original or dialect(model.program.dialect).encode(model.program, None)


def _listed(nodes: Sequence[str]) -> str:
    return ", ".join(nodes[:3]) + (f" and {len(nodes) - 3:,} more" if nodes[3:] else "")


def _describe(rewrite: Rewrite) -> str:
    nodes = _listed(rewrite.nodes)
    scope = (
        "across the trigger" if rewrite.across_trigger else "of these nodes' shapes and range of values only"
    )
    cost = _ms(rewrite.seconds) + (f", was {_ms(rewrite.plain_seconds)}" if rewrite.plain_seconds else "")
    evidence = f"It passed {counted(rewrite.cases, 'case')} {scope}"
    return f"Rewrote {nodes}: {rewrite.remedy}. {evidence}; alone: {cost}."


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"


def _save(editor: Editor, path: Path) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        editor.save(path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from error


def _install(staged: Sequence[Path], targets: Sequence[Path]) -> None:
    """Move the files beside their targets, then rename: no link is written through, no half file left."""
    folder = targets[-1].parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".opvet-", dir=folder) as beside:
            moves = [
                (shutil.move(file, beside), to)
                for file, to in zip(staged, targets, strict=True)
                if file.exists()
            ]
            for file, to in moves:
                os.replace(file, to)
    except OSError as error:
        raise UsageError(
            f"Cannot write {targets[-1]}: {error.strerror}. Name another file with -o."
        ) from error
