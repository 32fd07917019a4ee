"""Makes a small finding of a difference: through the exporter if that gives it again, and else by itself."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ..._backends.check import Checker
from ..._dialects import dialect
from ..._errors import InvalidProgram
from ..._judge import Outcome, Symptom
from ..._program import Program, edits
from ..cached_checker import CachedChecker, StageOver
from ..finding import Finding, Origin, Stage
from ..identity import identify
from ..pipeline import Diagnosis, run_for
from ..search import Search
from ..shrink import shrink
from .comparison import Difference
from .dataflow import StandIn
from .parts import compare_parts


def as_finding(difference: Difference, lines: Sequence[str], trigger: str) -> Finding:
    """A difference as it was met. Its id depends only on the operators on both sides, and on how it shows."""
    part, outcome = difference.part, difference.outcome
    nodes = tuple(node.name for node in part.nodes)
    if not nodes:  # the output is an input or a constant
        (name,) = part.outputs
        copy = dialect(part.dialect).copy_node(f"{name} as given", name)
        part = replace(part, inputs={copy.reads[0]: part.inputs[name]}, nodes=(copy,))
    if outcome.symptom is Symptom.THREW:  # or a runtime would refuse to load the repro's graph
        fed = {name: x for name, x in part.inputs.items() if not x.constant}
        part = edits.with_inputs(
            part, {n: replace(x, dynamic=(*range(len(x.shape)),)) for n, x in fed.items()}
        )
    stem = identify(part, outcome, None).rpartition("-")[0]
    origins = list(dict.fromkeys(node.op for node in difference.origins))
    digest = hashlib.sha256(repr((part.ops, origins, outcome.verdict.value)).encode()).hexdigest()
    origin = Origin(difference.source, tuple(lines), trigger)
    fields: dict[str, Any] = {"nodes": nodes, "reaches_output": True, "stage": Stage.EXPORT, "origin": origin}
    return Finding(f"export-{stem}-{digest[:6]}", part, outcome, **fields)


def through_exporter(finding: Finding, checker: Checker, seconds: float) -> Finding | None:
    """Export the source's part again, and diagnose that. None if the exporter is right on it."""
    assert finding.origin
    source = finding.origin.program
    outcome = checker.check(source)
    if not outcome.verdict.faulty or outcome.verdict is not finding.verdict:
        return None
    diagnosis = Diagnosis(Finding("", source, outcome, nodes=finding.nodes), (), (), checker, one_fault=True)
    run_for(diagnosis, checker, seconds)
    found = diagnosis.finding
    trigger = finding.origin.trigger if found.trigger is None else str(found.trigger)
    origin = Origin(found.program, finding.origin.lines, trigger, checker.worker.spec, checker.backend)
    cure = [f"The exporter's setting {key}={text} avoids it." for key, text in found.switch.items()]
    graph = checker.exported(found.program)
    learnt: dict[str, Any] = {
        key: getattr(found, key) for key in ("outcome", "neighbour", "pattern", "shrunk")
    }
    return replace(finding, program=graph, origin=origin, notes=(*finding.notes, *cure), **learnt)


def shrunk_together(finding: Finding, stand_in: StandIn, seconds: float) -> Finding:
    """Shrink the inputs that both parts share. Their nodes and their own constants stay as they are."""
    assert finding.origin
    pair = _Pair(finding.program, finding.origin.program, stand_in)
    if finding.outcome.symptom not in (Symptom.VALUES, Symptom.SHAPE, Symptom.DTYPE) or not pair.is_fed_alike:
        return finding
    cached = CachedChecker(cast(Checker, pair))
    cached.until = time.monotonic() + seconds
    search, done = Search(cached, finding.program, finding.outcome), False
    with contextlib.suppress(StageOver):
        shrink(search)
        done = True
    origin = replace(finding.origin, program=pair.source_for(search.best))
    return replace(finding, program=search.best, outcome=search.outcome, origin=origin, shrunk=done)


class _Pair:
    """Takes a `Checker`'s place while shrinking: it judges a deployed part by the source's."""

    history = ()

    def __init__(self, part: Program, source: Program, stand_in: StandIn) -> None:
        self._part, self._source, self._stand_in = part, source, stand_in
        self._shared = part.inputs.keys() & source.inputs.keys()
        # An input that only one side has may have been computed from the shared ones.
        sides = [[name for name, x in each.inputs.items() if not x.constant] for each in (part, source)]
        self.is_fed_alike = any(self._shared.issuperset(side) for side in sides) and self._shared.issuperset(
            sides[0]
        )

    def source_for(self, part: Program) -> Program:
        return edits.with_inputs(self._source, {name: part.inputs[name] for name in self._shared})

    def check(self, part: Program, **_: object) -> Outcome:
        if _calls(part) != _calls(self._part) or not all(map(self._may_be, part.inputs.items())):
            raise InvalidProgram("it no longer stands for the source's part")
        return compare_parts(part, self.source_for(part), self._stand_in)

    def _may_be(self, entry: tuple[str, Any]) -> bool:
        name, tensor = entry
        was = self._part.inputs[name]
        same = name in self._shared or tensor.data is was.data or np.array_equal(tensor.values, was.values)
        return same and tensor.dtype == was.dtype


def _calls(program: Program) -> tuple[list[tuple[str, Mapping[str, object]]], set[str], Sequence[str]]:
    return [(node.op, node.args) for node in program.nodes], set(program.inputs), program.outputs
