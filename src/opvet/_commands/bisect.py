"""`bisect`: the releases of a package that brought and fixed a fault."""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass, replace

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from .._backends import Worker
from .._backends.check import Checker
from .._diagnose.finding import Finding, Releases, Topic
from .._diagnose.signature import FailureSignature
from .._dialects import FEATURES, dialect
from .._errors import UsageError, first_line
from .._fleet.bisection import faulty_range
from .._fleet.environments import Environments, NotInstalled
from .._judge import Outcome, Symptom, Verdict
from .._program import Program, Tensor
from .._report.record import Report
from .._report.saved import Saved, require_dialect
from .._report.saved.again import run_again
from .._report.saved.backend import as_stored, with_own_code
from .._report.stored import save_releases
from .._report.target import Target
from .._report.text import counted
from .._session.session import Session, Settings

_SECONDS_EACH = 1800.0  # for each finding, without `--time`; what was installed is kept for the next run
_OLD_NUMPY = "numpy<2"  # wheels from before mid-2024 break on NumPy 2, and most do not say so to pip


@dataclass(frozen=True)
class _Trial:
    """How one release fared."""

    faulty: bool | None  # None if the release is skipped
    reason: str = ""
    python: str = ""
    outcome: Outcome | None = None
    target: Target | None = None

    @property
    def works(self) -> bool:
        """Whether the environment can run anything at all."""
        return self.target is not None


class _NotThere(Exception):
    """The release on which the fault was found passes here, so no other's verdict would mean anything."""


def bisect(saved: Saved, package: str, within: str, settings: Settings) -> Report:
    """Find the faulty releases of each finding, and store them with it. `within` limits those tried."""
    instead = "Install each release in an environment there, and name it to `opvet replay` with --python."
    settings.backend.require_local("bisect", instead)
    package, wanted = _parsed(package, within)
    if not saved.findings:
        raise UsageError(f"{saved.folder} holds no findings, so there is nothing to bisect.")
    backend, notes = as_stored(with_own_code(settings.backend, saved.target), saved.target)
    seconds = settings.seconds or _SECONDS_EACH * len(saved.findings)
    settings = replace(settings, backend=backend, reads=saved.files, seconds=seconds)
    with Session(settings, "bisect", local=False) as session:
        for note in notes:
            session.note(note)
        job = _Bisecting(session, saved, package, wanted)
        ranges = []
        for finding, folder in zip(saved.findings, saved.folders, strict=True):
            ranges.append(found := job.range_of(finding))
            try:
                if found:
                    save_releases(found, folder)
            except OSError as error:
                session.note(
                    f"{folder} could not be given its range ({error.strerror}). This run's copy has it."
                )
        session.ruling = _ruling(ranges)
    return session.report


def _parsed(package: str, within: str) -> tuple[str, SpecifierSet]:
    try:
        return canonicalize_name(package, validate=True), SpecifierSet(within)
    except InvalidName:
        raise UsageError(f"--package {package} is no package's name. Give one such as onnxruntime.") from None
    except InvalidSpecifier:
        raise UsageError(
            f"--releases {within} is no range of versions. Write one like '>=1.18,<1.25'."
        ) from None


class _Bisecting:
    def __init__(self, session: Session, saved: Saved, package: str, wanted: SpecifierSet) -> None:
        self._session, self._saved, self._package, self._wanted = session, saved, package, wanted
        self._environments = Environments(session.settings.backend.python, lambda: session.deadline)
        self._unusable: dict[Version, _Trial] = {}  # whatever the finding
        session.progress(f"listing the releases of {package}")
        self._releases, hidden = self._environments.releases(package)
        unwanted = set(self._releases) - set(wanted.filter(self._releases))
        self._untriable = dict.fromkeys(unwanted, "it is not within --releases") | dict.fromkeys(
            hidden, "pip does not offer it: it is yanked, or is for another Python or system"
        )
        if not any(wanted.filter(self._releases)):
            offered = f"{self._releases[0]} to {self._releases[-1]}" if self._releases else "none"
            raise UsageError(f"No release of {package} is within --releases {wanted}; pip offers {offered}.")

    def range_of(self, finding: Finding) -> Releases | None:
        package, stored = self._package, self._saved.target
        found_on = _release_of(package, stored)
        hint = found_on or _release_of(package.partition("-")[0], stored)  # onnxruntime-gpu says onnxruntime
        trials: dict[Version, _Trial] = {}

        def trial(release: Version) -> bool | None:
            trials[release] = self._unusable.get(release) or self._try(finding, release)
            if release == found_on and trials[release].faulty is False:
                raise _NotThere
            return trials[release].faulty

        found = None
        try:
            with contextlib.suppress(_NotThere):
                wanted = list(self._wanted.filter(self._releases))
                found = faulty_range(package, wanted, hint, trial, self._untriable)
            for release, why in self._untriable.items():
                if found and _may_be_an_end(release, found):
                    trials[release] = _Trial(None, why)
        finally:
            self._report(finding, found, trials)
        return found

    def _try(self, finding: Finding, release: Version) -> _Trial:
        self._session.progress(f"installing {self._package} {release}")
        try:
            python = self._environments.interpreter(f"{self._package}=={release}")
        except NotInstalled as error:
            return self._unusable.setdefault(release, _Trial(None, f"it does not install: {error}"))
        self._session.progress(f"trying {self._package} {release}")
        trial = self._run(finding, release, python)
        if trial.faulty is None and not trial.works:
            with contextlib.suppress(NotInstalled):
                again = self._run(finding, release, self._environments.interpreter(_OLD_NUMPY, python))
                trial = again if again.works else trial
        if trial.outcome:
            self._session.tally.add(finding.program, trial.outcome)
        return trial if trial.works else self._unusable.setdefault(release, trial)

    def _run(self, finding: Finding, release: Version, python: str) -> _Trial:
        spec = replace(self._session.settings.backend, python=python)
        with Checker(Worker(spec), self._session.deadline) as checker:
            try:
                target = Target.of(spec, checker.backend)
            except UsageError as error:
                cause = str(error).replace(python, "its environment").partition(". ")[0]
                return _Trial(None, f"it does not start: {cause}", python)
            require_dialect(self._saved, checker)
            loaded = _release_of(self._package, target)
            if loaded and Version(loaded.base_version) != Version(release.base_version):
                return _Trial(
                    None, f"the backend loads {loaded} instead; check PYTHONPATH", python, None, target
                )
            try:
                outcome, _ = run_again(finding, checker)
                if (
                    outcome.verdict is Verdict.CRASH
                    and (copy := checker.check(_copy(finding))).verdict.faulty
                ):
                    return _Trial(None, f"it cannot even copy a tensor: {copy.reason}", python)
            except (RuntimeError, UsageError) as error:
                return _Trial(None, f"opvet cannot drive it: {first_line(error)}", python)
        return _Trial(*_reading(finding, outcome), python, outcome, target)

    def _report(self, finding: Finding, found: Releases | None, trials: dict[Version, _Trial]) -> None:
        session, tried = self._session, sorted(trials.items())
        results = {True: "fails", False: "passes", None: "skipped"}
        rows = [
            {"release": str(release), "result": results[it.faulty], "reason": it.reason, "python": it.python}
            for release, it in tried
        ]
        entry = {"id": finding.id, "releases": found and asdict(found), "tried": rows}
        session.details.setdefault("bisected", []).append(entry)
        words = _described(found, trials) if found else f"no range was found in {self._package}"
        session.summary.append(f"{finding.id}: {words}")
        session.summary += [
            f"  {row['release']} {row['result']}" + (f": {row['reason']}" * (row["result"] == "skipped"))
            for row in rows
        ]
        shown = next((trial for trial in trials.values() if trial.faulty), None)
        session.target = session.target or (shown.target if shown else None)
        if found:
            finding = replace(finding, releases=found)
            finding = finding.with_note(f"Bisected: {words}.", Topic.BISECTED)
        if shown and shown.outcome:
            session.adopt(replace(finding, outcome=shown.outcome))


def _reading(finding: Finding, outcome: Outcome) -> tuple[bool | None, str]:
    """Whether a release has the fault, and why. One that fails in another way may hide it, so is skipped."""
    if not outcome.verdict.judged:
        return None, f"the case is {outcome.verdict}: {outcome.reason}"
    if outcome.verdict is Verdict.OK:
        return False, ""
    milder = outcome.verdict is Verdict.IMPRECISE and finding.verdict is not Verdict.IMPRECISE
    other_error = outcome.symptom is Symptom.THREW and not FailureSignature.of(finding.outcome).resembles(
        FailureSignature.of(outcome)
    )
    if milder or other_error or outcome.symptom is not finding.outcome.symptom:
        return None, f"it fails in another way ({outcome.verdict}): {outcome.reason}"
    return True, outcome.reason


def _copy(finding: Finding) -> Program:
    """A control: in a broken environment, such as one with too new a NumPy, every case crashes."""
    name = finding.program.dialect
    node, opsets = dialect(name).copy_node("x", "y"), {"": 13} if FEATURES[name].has_opsets else {}
    return Program(name, {"x": Tensor((2,), "float32")}, (node,), ("y",), opsets)


def _release_of(package: str, target: Target) -> Version | None:
    with contextlib.suppress(InvalidVersion):
        for name, release in target.versions.items():
            if canonicalize_name(name) == package:
                return Version(Version(release).public)
    return None


def _may_be_an_end(release: Version, found: Releases) -> bool:
    """Whether a release that was not tried may be the one that brought the fault, or its fix."""
    brought = found.since and Version(found.since) <= release < Version(found.first_faulty)
    fixed = found.fixed_in and Version(found.last_faulty) < release < Version(found.fixed_in)
    return bool(brought or fixed)


def _described(found: Releases, trials: dict[Version, _Trial]) -> str:
    brought = f"first faulty in {found.first_faulty}"
    if found.since is None:
        brought = f"faulty as far back as {found.first_faulty}, the oldest release that could be tried"
    elif found.since != found.first_faulty:
        brought += f", or in a skipped release from {found.since}"
    fixed = f"still faulty in {found.last_faulty}, the newest that could be tried"
    if found.fixed_in:
        unsure = any(Version(found.last_faulty) < release < Version(found.fixed_in) for release in trials)
        fixed = f"fixed in {found.fixed_in}" + unsure * f", or in a skipped release after {found.last_faulty}"
    return f"{found.package} is {brought}; {fixed}"


def _ruling(ranges: list[Releases | None]) -> tuple[int, str]:
    found = [each for each in ranges if each]
    fixed = [each for each in found if each.fixed_in]
    status = 1 if len(fixed) < len(found) else 3 if len(found) < len(ranges) else 0
    if not found:
        return status, "No release that was tried shows the fault here, so there is no range"
    if len(ranges) > 1:
        return status, f"{len(found)} of {counted(len(ranges), 'finding')} bisected, and {len(fixed)} fixed"
    (one,) = found
    if one.fixed_in:
        return status, f"Fixed in {one.package} {one.fixed_in}; {one.last_faulty} fails"
    return status, f"Not fixed: {one.package} {one.last_faulty} fails"
