"""Finds where a narrow float type ruins a model's outputs: by its range, or by its few digits."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..._dialects import Tag, Trait, dialect, operator_of
from ..._dialects.noise import finite_size
from ..._dialects.roundings import Roundings, Simulation
from ..._judge.loss import loss_of
from ..._program import dtypes
from .fault import Cause, Fault, Reason
from .study import Study, fewest

NOTICEABLE = 0.05  # a smaller error is not worth a search for its cause
_RUINOUS = 0.1  # an error that lost digits must reach, since they always cause some
_ADRIFT = 0.25  # and one that must be reached if no single node is to blame
_JUMP = 8  # times the error of its operands, in the result of a node that cancels
_NEAR = 4  # how many nodes back the roundings may lie that a cancellation uncovers
_MASKED = -1000.0
_K = TypeVar("_K")


def float_faults(study: Study, until: float) -> tuple[list[Fault], float]:
    """The faults, and the error that ordinary rounding leaves without them. `until` ends the narrowing."""
    roundings, sites = study.roundings, study.floats
    study.run(())
    unbounded, faults = roundings.run({*sites, *study.fixed}, sites), []
    if study.worst(unbounded.outputs).broad > _RUINOUS and (faults := _of_digits(study, unbounded, until)):
        sites = [name for name in sites if not any(name in fault.sites for fault in faults)]
        unbounded = roundings.run({*sites, *study.fixed}, sites)
    ordinary = study.losses(unbounded.outputs)
    pairs = zip(study.losses(study.run(sites)), ordinary, strict=True)
    if any(loss.worst > max(NOTICEABLE, 4 * usual.worst) for loss, usual in pairs):
        allowed = [max(NOTICEABLE / 2, 2 * usual.worst) for usual in ordinary]
        faults += _of_range(study, unbounded, allowed, until)
    return faults, max(usual.worst for usual in ordinary)


def _of_range(study: Study, unbounded: Simulation, allowed: Sequence[float], until: float) -> list[Fault]:
    """`allowed` is the error that each output may keep once the faults are cured."""
    roundings = study.roundings
    sites = [name for name in study.floats if name in unbounded.unbounded]
    reasons = {name: found for name in sites if (found := _beyond_range(roundings, unbounded, name))}
    origins = _origins(roundings, unbounded, reasons)
    regions = _grouped(reasons, origins.__getitem__)

    def kind(origin: str) -> tuple[Cause, str]:
        return reasons[origin].cause, roundings.node_of(origin).op

    def suffice(chosen: Iterable[str]) -> bool:
        losses = study.losses(study.run(sites, [name for origin in chosen for name in regions[origin]]))
        return all(loss.worst <= most for loss, most in zip(losses, allowed, strict=True))

    # Nearly every tensor has some tiny value, so those are the first to be ruled out.
    kinds = sorted(_grouped(regions, kind).values(), key=lambda each: kind(each[0])[0] is not Cause.UNDERFLOW)
    kinds = fewest(kinds, lambda chosen: suffice(origin for each in chosen for origin in each), np.inf)
    guilty = fewest([origin for each in kinds for origin in each], suffice, until)
    # An underflow has no bounds as clear as an overflow's, so it is only now known which follow from others.
    guilty_sites = {name: reasons[name] for origin in guilty for name in regions[origin]}
    origins = _origins(roundings, unbounded, guilty_sites, of_underflow=True)
    return [
        Fault(
            reasons[places[0]],
            tuple(places),
            frozenset(name for name in guilty_sites if origins[name] in places),
            (places[0],),
        )
        for places in _grouped(sorted(set(origins.values()), key=roundings.index_of), kind).values()
    ]


def _grouped(names: Iterable[str], key: Callable[[str], _K]) -> dict[_K, list[str]]:
    groups: dict[_K, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def _beyond_range(roundings: Roundings, unbounded: Simulation, name: str) -> Reason | None:
    dtype = roundings.floats[name]
    form, (least, most) = dtypes.float_format(dtype), unbounded.extremes.get(name, (np.inf, 0))
    if name in roundings.originals:
        original, held = roundings.originals[name], dtypes.widen(roundings.trace.program.inputs[name].values)
        with np.errstate(all="ignore"):
            at = np.nan_to_num(np.abs(np.log((np.abs(original) + 1e-45) / (np.abs(held) + 1e-45)))).argmax()
        cause = Cause.INFINITE if np.isinf(held.flat[at]) else Cause.CLAMPED
        return Reason(cause, dtype, float(original.flat[at]), float(held.flat[at]))
    if most > form.largest:
        negative = unbounded.values[name].max(initial=0) < most / 2 < -unbounded.values[name].min(initial=0)
        return Reason(Cause.OVERFLOW, dtype, -most if negative else most, form.largest)
    if least < form.smallest_normal:
        value = most if most < form.smallest_normal else least
        return Reason(Cause.UNDERFLOW, dtype, value, form.smallest_normal)
    return None


def _origins(
    roundings: Roundings, unbounded: Simulation, reasons: Mapping[str, Reason], of_underflow: bool = False
) -> dict[str, str]:
    """For each value that is out of range, the first in the chain of such values that leads to it."""
    program = roundings.program
    found = {name: name for name in reasons if name in program.inputs}
    for node in program.nodes:
        moves = Trait.EXACT in dialect(program.dialect).traits(node)
        for name in filter(unbounded.values.__contains__, node.outputs):
            for origin in (found[operand] for operand in node.reads if operand in found):
                reason, own = reasons[origin], reasons.get(name)
                if reason.cause is Cause.UNDERFLOW:
                    follows = of_underflow and (own.cause is Cause.UNDERFLOW if own else moves)
                else:
                    follows = _largest(unbounded.values[name]) > dtypes.float_format(reason.dtype).largest
                if follows:
                    found[name] = origin
                    break
            else:
                found.update({name: name} if name in reasons else {})
    return {name: found.get(name, name) for name in reasons}


def _largest(values: np.ndarray) -> float:
    return float(finite_size(values).max(initial=0)) if values.dtype.kind == "f" else 0.0


def _of_digits(study: Study, rounded: Simulation, until: float) -> list[Fault]:
    """The nodes at which the error jumps, if the roundings just before them are enough to ruin an output."""
    roundings = study.roundings
    exact = roundings.run(study.fixed).values
    errors = {
        name: loss_of(name, exact[name], values).broad
        for name, values in rounded.values.items()
        if name in exact and values.dtype.kind in "fiub"
    }
    off = [name for name in errors if errors[name] > _RUINOUS and name in roundings.trace.writer]
    off.sort(key=roundings.index_of)
    before = {name: max(errors.get(each, 0) for each in ("", *roundings.node_of(name).reads)) for name in off}
    jumps = [name for name in off if before[name] < min(_RUINOUS, errors[name] / _JUMP)]
    reasons = {name: _lost_digits(roundings, exact, rounded, name) for name in jumps}
    faults = []
    for places in _grouped(filter(reasons.get, jumps), lambda name: roundings.node_of(name).op).values():
        near = _near(roundings, places)
        if study.worst(study.run(near, near)).broad > _RUINOUS:

            def suffice(chosen: Sequence[str], near: Sequence[str] = near) -> bool:
                rest = set(near).difference(chosen)
                return study.worst(study.run(rest, rest)).broad <= _RUINOUS / 4

            sites, reason = fewest(near, suffice, until), reasons[places[0]]
            own = _near(roundings, places[:1])
            first = min((own.index(name) for name in sites if name in own), default=len(own))
            assert reason
            faults.append(Fault(reason, tuple(places), frozenset(sites), (*own[first:], places[0])))
    loss = study.worst(rounded.outputs)
    if faults or not off or not (loss.lost or (loss.error > _ADRIFT and all(reasons.values()))):
        return faults
    dtype = roundings.floats.get(off[0], roundings.floats[study.floats[0]])
    reason = Reason(Cause.DRIFT, dtype, min(errors[off[0]], 1), dtypes.float_format(dtype).roundoff)
    return [Fault(reason, (off[0],), frozenset(study.floats), ())]


def _lost_digits(
    roundings: Roundings, exact: Mapping[str, np.ndarray], rounded: Simulation, name: str
) -> Reason | None:
    """Why the error jumps at a value. None if that is no fault: a near tie, or a row that is all masked."""
    node = roundings.node_of(name)
    operands = [each for each in node.reads if each in exact and exact[each].dtype.kind == "f"]
    operand = max(operands or [name], key=lambda each: _largest(exact[each]))
    values, dtype = exact[operand], roundings.floats.get(operand) or next(iter(roundings.floats.values()))
    size, traits = _largest(values), dialect(roundings.program.dialect).traits(node)
    spacing = float(dtypes.ulp(np.asarray(size), dtype))
    if exact[name].dtype.kind != "f" or traits & (Trait.EXACT | Trait.WHOLE):
        whole = (values == np.rint(values)).all() and not np.array_equal(
            values, rounded.values.get(operand, 0)
        )
        return Reason(Cause.WHOLE_NUMBER, dtype, size, spacing) if whole and spacing > 1 else None
    attends = Tag.SOFTMAX in operator_of(node).tags or Trait.MATRIX in traits
    if attends and values.ndim and values.size and (values.max(-1) < _MASKED).any():
        return None
    return Reason(Cause.CANCELLATION, dtype, size, spacing)


def _near(roundings: Roundings, names: Collection[str]) -> list[str]:
    """These values and the rounded ones shortly before them. A node that only moves a value is no step."""
    steps, program = dict.fromkeys(names, 0), roundings.program
    for node in reversed(program.nodes):
        far = min((steps[name] for name in node.outputs if name in steps), default=_NEAR)
        moves = Trait.EXACT in dialect(program.dialect).traits(node)
        for name in node.reads if far < _NEAR else ():
            steps[name] = min(steps.get(name, _NEAR), far + (not moves))
    return sorted(steps.keys() & roundings.floats.keys(), key=roundings.index_of)
