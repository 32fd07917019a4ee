"""A precision fault as a small case: a Program whose results on the backend are far from the exact ones."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..._backends.check import Checker
from ..._backends.check.replies import judge_reply
from ..._dialects import Evaluation, Precision, Trait, Value, dialect
from ..._dialects.roundings import Roundings
from ..._errors import InvalidProgram, NoReference
from ..._judge import Mismatch, Outcome, Symptom, Verdict
from ..._judge.nearness import VISIBLE
from ..._program import Program, Symbol, Tensor, dtypes, edits
from ..._program.facts import Call, Fact
from ..._program.trigger import Condition, Trigger
from ..cached_checker import CachedChecker, StageOver
from ..finding import Finding, Stage
from ..identity import identify
from ..locate.parts import Parts
from ..passes import shapes
from ..search import Search
from ..shrink import shrink
from .fault import Fault

MOST_NODES = 16  # of a case that is shrunk, and gets a trigger
ORIGINAL = "_in_source"  # an input that no node reads holds what the constant of the same stem was


def check_case(program: Program, checker: Checker, options: Mapping[str, str] | None = None) -> Outcome:
    """Run a case, and hold its results against the exact ones. Raises InvalidProgram or OutOfTime."""
    own = dialect(program.dialect)
    try:
        declared = own.evaluate(program)
        reply = checker.ask(program, own.encode(program, declared), options=options)
        if not reply.ran or len(reply.results) != len(declared.values):
            return judge_reply(program, declared, reply)
        types = {name: declared.values[name].dtype for name in program.outputs}
        roundings = Roundings(own.trace(program), types, Precision(), "float64")
        for name, tensor in program.inputs.items():
            if (stem := name.removesuffix(ORIGINAL)) != name and stem in roundings.types:
                stored = declared.values[stem].data if stem in types else roundings.stored(stem)
                if tensor.shape != stored.shape:
                    raise InvalidProgram(f"{stem} has not the shape that it has in the source")
                roundings.originals[stem] = tensor.values
        exact = roundings.run().outputs
    except NoReference as error:
        return Outcome(Verdict.UNDECIDED, f"no reference: {error}")
    actual = dict(zip(declared.values, reply.results, strict=True))
    expected = Evaluation({name: Value(dtypes.widen(values), types[name]) for name, values in exact.items()})
    outcome = Outcome(Verdict.OK, expected=expected, actual=actual, precision=Precision(**reply.precision))
    for name, value in expected.values.items():
        grid = roundings.grids.get(name) if dtypes.is_integer(value.dtype) else None
        if mismatch := _mismatch(name, value, actual[name], grid.zero if grid else 0):
            got, wanted = (side[mismatch.bad].flat[0] for side in (mismatch.actual, mismatch.expected))
            reason = f"{name} holds {got:.6g}, where exact arithmetic gives {wanted:.6g}"
            wrong = {"verdict": Verdict.WRONG, "reason": reason, "symptom": Symptom.VALUES}
            return replace(outcome, mismatch=mismatch, subject=name, **wrong)  # type: ignore[arg-type]
    return outcome


def _mismatch(name: str, value: Value, result: np.ndarray, zero: np.ndarray | int) -> Mismatch | None:
    """The elements that are visibly off, and of those only the worst: every quantiser loses tiny ones."""
    if result.shape != value.data.shape or value.data.dtype.kind not in "fiu":
        return None
    exact, actual = value.data.astype(np.float64), result.astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.where(np.isfinite(exact), np.nan_to_num(np.abs(actual - exact), nan=np.inf), 0)
        allowance = np.where(np.isfinite(exact), np.abs(exact - zero) * VISIBLE, np.inf)
        off = error > allowance
        bad = np.asarray(off & (error >= error.max(initial=0, where=off) / 2))
        allowance = np.where(off & ~bad, 2 * error, allowance)
    return Mismatch(name, value.dtype, exact, actual, allowance, bad, np.inf) if bad.any() else None


class _CachedCases(CachedChecker):
    def once(self, program: Program) -> Outcome | None:
        self.mind_time()
        with contextlib.suppress(InvalidProgram):
            return check_case(program, self.checker)
        return None


def as_finding(roundings: Roundings, fault: Fault, checker: Checker) -> Finding:
    """The fault's finding, with the fewest nodes that show it on this backend, or else the whole model."""
    for program in filter(None, (_cut(roundings, fault), roundings.program)):
        program = _with_originals(roundings, program, fault)
        with contextlib.suppress(InvalidProgram):
            if (outcome := check_case(program, checker)).mismatch:
                break
    else:
        outcome = Outcome(Verdict.WRONG, "the outputs are far from the exact ones", Symptom.VALUES)
    nodes = tuple(dict.fromkeys(roundings.node_of(name).name for name in fault.places))
    first = replace(program, nodes=(roundings.node_of(fault.places[0]),))
    stem = identify(first, outcome, None).rpartition("-")[0]
    digest = hashlib.sha256(repr((stem, Stage.PRECISION.value, fault.reason.cause.value)).encode())
    return Finding(
        f"{stem}-{digest.hexdigest()[:6]}",
        program,
        outcome,
        _trigger(program),
        nodes=nodes,
        cases=len(nodes),
        reaches_output=True,
        first_seen=program,
        first_mismatch=outcome.mismatch,
        stage=Stage.PRECISION,
    )


def shrunk(finding: Finding, checker: Checker, seconds: float, keeps_values: bool) -> Finding:
    """With its smallest case. It `keeps_values` if any other values would fail too, as in a quantiser."""
    cached = _CachedCases(checker)
    cached.until = time.monotonic() + seconds
    search, done = Search(cached, finding.program, finding.outcome), False
    with contextlib.suppress(StageOver):
        if keeps_values:
            for step in (
                shapes.all_extents_to_one,
                shapes.crop_extents,
                shapes.bisect_extents,
                shapes.drop_axes,
            ):
                step(search)
        else:
            shrink(search)
        done = True
    program, outcome = search.best, search.outcome
    finding = replace(finding, program=program, outcome=outcome, trigger=_trigger(program), shrunk=done)
    narrowed = outcome.precision.everywhere.keys() & {tensor.dtype for tensor in program.inputs.values()}
    for switch in checker.backend.switches if narrowed else ():
        if (
            not switch.get("restart")
            and check_case(program, checker, switch["options"]).verdict is Verdict.OK
        ):
            return replace(finding, switch=dict(switch["options"]))
    return finding


def _cut(roundings: Roundings, fault: Fault) -> Program | None:
    trace, own = roundings.trace, dialect(roundings.program.dialect)
    indices = set(map(roundings.index_of, fault.shown_by))
    for name in filter(roundings.grids.__contains__, fault.shown_by):  # with the node that dequantises it
        readers = (at for at in trace.readers.get(name, ()) if name == trace.program.nodes[at].reads[0])
        alone = (at for at in readers if sum(not x.constant for x in trace.operands[at].values()) <= 1)
        indices.update([at for at in alone if not own.traits(trace.program.nodes[at]) & Trait.EXACT][:1])
    program = Parts(trace).case(indices) if indices else None
    if program is None:
        return None
    last = program.nodes[-1]
    program = replace(program, outputs=tuple(name for name in last.outputs if name in program.outputs))
    first = program.nodes[0]
    if Trait.QUANTISER in own.traits(first) and first.outputs[0] in roundings.grids:
        tensor, bounds = program.inputs[first.reads[0]], roundings.activation(first.outputs[0])
        if bounds:
            program = edits.with_fields(program, first.reads[:1], data=tensor.values.clip(*bounds))
    return program


def _with_originals(roundings: Roundings, program: Program, fault: Fault) -> Program:
    made = {*program.inputs, *(name for node in program.nodes for name in node.outputs)}
    names = made & fault.sites & roundings.originals.keys()
    originals = {name: dtypes.convert(roundings.originals[name], "float32") for name in sorted(names)}
    inputs = {name + ORIGINAL: Tensor.of(x, constant=True, private=True) for name, x in originals.items()}
    return edits.with_inputs(program, inputs)


def _trigger(program: Program) -> Trigger | None:
    """Its operators, in the narrowest type that the first of them names."""
    node = program.nodes[0]
    call = Call(node, program.inputs, program)
    named = [(Fact("dtype", slot), tensor.dtype) for slot, tensor in call.operands.items()]
    symbols = ((key, arg) for key, arg in node.args.items() if isinstance(arg, Symbol))
    named += [(Fact("attribute", key), arg.name) for key, arg in symbols if arg.kind == "dtype"]
    named = [(fact, dtype) for fact, dtype in named if dtype != "bool"]
    narrowest = sorted(named, key=lambda item: dtypes.numpy_dtype(item[1]).itemsize)[:1]
    conditions = [Condition(fact, "==", dtype) for fact, dtype in narrowest]
    return Trigger.of(program, conditions) if len(program.nodes) <= MOST_NODES else None
