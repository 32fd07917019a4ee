"""A finding on disk: `finding.json`, with its Program in `program.json` and `program.npz`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from packaging.version import Version

from .._backends.registry import EXPORTER, BackendSpec
from .._diagnose.finding import Finding, Origin, Releases, Stage, Triage, with_topics
from .._dialects import FEATURES, Precision
from .._errors import UsageError
from .._judge import Outcome, Symptom, Verdict
from .._program import store
from .._program.store import all_typed, typed
from .._program.trigger import Trigger
from .atomic import replace_file
from .harmless import require_harmless
from .seal import seal_of
from .seen import SEEN_FILE, load_seen, save_seen
from .target import Target

FORMAT = 1
FINDING_FILE = "finding.json"
_PROGRAM_FILES = ("program.json", "program.npz")
_SOURCE_FILES = ("source.json", "source.npz")
_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]*")


def save_finding(finding: Finding, target: Target, folder: Path, others: Iterable[str] = ()) -> None:
    """Write a finding. `others` are the further files in its folder, which a later run may remove."""
    save_facts(finding, target, folder, others)
    store.save(finding.program, folder / _PROGRAM_FILES[0])
    if finding.origin:
        store.save(finding.origin.program, folder / _SOURCE_FILES[0])


def save_facts(finding: Finding, target: Target, folder: Path, others: Iterable[str]) -> None:
    """As `save_finding`, but without the Program, which may be large."""
    outcome, origin = finding.outcome, finding.origin
    others = [*others, *(_SOURCE_FILES if origin else ())]
    seen = finding.also_seen if FEATURES[finding.program.dialect].has_guards else ()  # only guards need them
    document = {
        "format": FORMAT,
        "id": finding.id,
        "verdict": outcome.verdict.value,
        "stage": finding.stage.value,
        "symptom": outcome.symptom and outcome.symptom.value,
        "reason": outcome.reason,
        "subject": outcome.subject,
        "precision": asdict(outcome.precision),
        "trigger": finding.trigger.to_json() if finding.trigger is not None else None,
        "neighbour": finding.neighbour,
        "pattern": finding.pattern,
        "control": finding.control,
        "switch": dict(finding.switch),
        "rate": float(finding.rate),
        "shrunk": bool(finding.shrunk),
        "cases": finding.cases,
        "nodes": finding.nodes,
        "reaches_output": finding.reaches_output,
        "notes": finding.notes,
        "topics": finding.topics,
        "cause": finding.cause,
        "triage": finding.triage and asdict(finding.triage),
        "untriaged": finding.untriaged,
        "met_in": finding.met_in,
        "part_of": finding.part_of,
        "link": finding.link,
        "releases": finding.releases and asdict(finding.releases),
        "source": origin
        and {"lines": origin.lines, "trigger": origin.trigger, "exporter": _named(origin.exporter)},
        "backend": {
            "name": target.name,
            "versions": target.versions,
            "environment": target.environment,
            "options": target.options,
            "preloads": target.preloads,
            "python": target.python,
            "ssh": target.ssh,
            "seal": target.seal or seal_of(target),  # another run's seal is kept, never replaced by ours
        },
        "files": sorted({*_PROGRAM_FILES, *([SEEN_FILE] if seen else []), *others} - {FINDING_FILE}),
    }
    text = json.dumps(document, indent=1, default=lambda scalar: scalar.item())
    replace_file(folder / FINDING_FILE, f"{text}\n".encode())
    if seen:
        save_seen(seen, folder)


def save_releases(releases: Releases, folder: Path) -> None:
    """Add the range to a stored finding, in one step, and leave all else as it is. Raises OSError."""
    document = store.read_document(folder / FINDING_FILE, FORMAT) | {"releases": asdict(releases)}
    replace_file(folder / FINDING_FILE, f"{json.dumps(document, indent=1)}\n".encode())


def load_finding(folder: Path) -> tuple[Finding, Target]:
    """A finding and the backend that it was found on. Raises UsageError.

    Its outcome has no arrays: check its Program for those. The target's preloads and interpreter are
    code that a stranger may have named, so they are for showing, unless `seal.is_own` vouches for them.
    """
    with store.reading(folder / FINDING_FILE):
        document = store.read_document(folder / FINDING_FILE, FORMAT)
        program = store.load(folder / _PROGRAM_FILES[0])
        require_harmless(program)
        outcome = Outcome(
            Verdict(document["verdict"]),
            typed(document["reason"], str),
            Symptom(document["symptom"]) if document["symptom"] else None,
            subject=typed(document["subject"], str),
            precision=_precision(**document["precision"]),
        )
        if not outcome.verdict.faulty or not 0 <= document["rate"] <= 1:
            raise ValueError("its verdict or rate is not that of a finding")
        reaches_output = document["reaches_output"]
        finding = Finding(
            typed(document["id"], str),
            program,
            outcome,
            None if document["trigger"] is None else Trigger.from_json(document["trigger"]),
            switch=_texts(document["switch"]),
            rate=float(document["rate"]),
            shrunk=typed(document["shrunk"], bool),
            cases=typed(document["cases"], int),
            nodes=all_typed(document["nodes"], str),
            reaches_output=None if reaches_output is None else typed(reaches_output, bool),
            also_seen=load_seen(folder),
            notes=all_typed(document["notes"], str),
            topics=_texts(document.get("topics", {})),
            cause=typed(document.get("cause", ""), str),
            triage=_triage(document.get("triage")),
            untriaged=typed(document.get("untriaged", 0), int),
            met_in=all_typed(document.get("met_in", []), str),
            part_of=typed(document.get("part_of", ""), str),
            link=typed(document.get("link", ""), str),
            neighbour=typed(document["neighbour"], str),
            pattern=typed(document["pattern"], str),
            control=typed(document["control"], str),
            releases=_releases(document.get("releases")),
            stage=Stage(document.get("stage", Stage.RUNTIME)),
            origin=_origin(document.get("source"), folder),
        )
        return finding if "topics" in document else with_topics(finding), read_target(document["backend"])


def read_target(backend: Mapping[str, Any]) -> Target:
    """Read the "backend" of a finding or a report. Call it inside `store.reading`."""
    return Target(
        typed(backend["name"], str),
        _texts(backend["versions"]),
        _texts(backend["environment"]),
        _texts(backend["options"]),
        all_typed(backend["preloads"], str),
        typed(backend.get("python", ""), str),
        seal=typed(backend.get("seal", ""), str),
        ssh=typed(backend.get("ssh", ""), str),
    )


def listed_files(folder: Path) -> list[str]:
    """The files that opvet wrote into a finding's folder, the list's own file last."""
    try:
        with store.reading(folder):
            names = all_typed(store.read_document(folder / FINDING_FILE, FORMAT)["files"], str)
    except UsageError:
        return []
    return [*filter(_FILE_NAME.fullmatch, names), FINDING_FILE]


def _named(exporter: BackendSpec | None) -> dict[str, Any] | None:
    return {"name": exporter.device, "options": dict(exporter.options)} if exporter else None


def _origin(stored: Mapping[str, Any] | None, folder: Path) -> Origin | None:
    if stored is None:
        return None
    require_harmless(program := store.load(folder / _SOURCE_FILES[0]))
    named = stored["exporter"]
    exporter = named and BackendSpec(EXPORTER, typed(named["name"], str), options=_texts(named["options"]))
    return Origin(program, all_typed(stored["lines"], str), typed(stored["trigger"], str), exporter)


def _triage(stored: Mapping[str, Any] | None) -> Triage | None:
    return None if stored is None else Triage(all_typed(stored["kernels"], str), typed(stored["cure"], str))


def _releases(stored: Mapping[str, Any] | None) -> Releases | None:
    if stored is None:
        return None
    if not _FILE_NAME.fullmatch(stored["package"]):
        raise ValueError(f"{stored['package']!r} is no package's name")
    first, last = (str(Version(stored[key])) for key in ("first_faulty", "last_faulty"))
    since, fixed_in = (str(Version(stored[key])) if stored[key] else None for key in ("since", "fixed_in"))
    return Releases(stored["package"], first, last, since, fixed_in)


def _precision(everywhere: object, matrix: object, flushed: object = None, **stated: object) -> Precision:
    flags = {key: typed(value, bool) for key, value in stated.items()}
    return Precision(_texts(everywhere), _texts(matrix), flushed=all_typed(flushed or [], str), **flags)


def _texts(mapping: object) -> dict[str, str]:
    return {key: typed(value, str) for key, value in typed(mapping, dict).items()}
