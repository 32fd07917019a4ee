"""Making a fault show again. That may take one run, several runs, or an earlier call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._judge import Outcome
from .._program import GRADIENT, Program
from .._program.fitting import with_extent
from .cached_checker import CachedChecker
from .signature import FailureSignature
from .spellings import kernel_of

_RUNS = 20
_SLOW_RUNS = 4
_RATE_RUNS = 48


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A case that fails in a new process, and the share of runs in which it does."""

    program: Program  # with the earlier calls that it needs
    outcome: Outcome
    rate: float = 1.0


def failure(cached: CachedChecker, program: Program, signature: FailureSignature) -> Outcome | None:
    """Run a case once. Gives its outcome if it shows this fault, and else None."""
    outcome = cached.once(program)
    return outcome if outcome is not None and signature.resembles(FailureSignature.of(outcome)) else None


def fresh_failure(cached: CachedChecker, program: Program, signature: FailureSignature) -> Outcome | None:
    """As `failure`, in a new backend process."""
    cached.restart()
    return failure(cached, program, signature)


def recur(
    cached: CachedChecker, program: Program, seen: Outcome, history: Sequence[Program]
) -> Recurrence | None:
    """The case in a form that fails in a new process, as a repro must. None if none was found."""
    signature, alone = FailureSignature.of(seen), program.without_earlier()
    runs = _SLOW_RUNS if seen.seconds > 0.1 or cached.checker.backend.pack > 1 else _RUNS
    # Alone it must pass. After that it may always fail, if the backend keeps what it has compiled.
    fails = (failure(cached, alone, signature) is not None for _ in range(runs))
    needs_its_calls = program.same_model and not next(fails) and len(set(fails)) == 1
    if needs_its_calls and (outcome := failure(cached, program, signature)):
        return Recurrence(program, outcome)  # it is tried in a new process once it is shrunk
    # A restart costs more than most diagnoses. State that is left by unrelated operators is rare.
    ran = set(map(kernel_of, cached.checker.ops_run))
    # A backend that lowers loads each case as a program of its own.
    unspoilt = cached.checker.backend.lowers or ran.isdisjoint(map(kernel_of, set(program.ops) - {GRADIENT}))
    if outcome := (failure if unspoilt else fresh_failure)(cached, alone, signature):
        return Recurrence(alone, outcome)
    if failures := [outcome for _ in range(runs) if (outcome := failure(cached, alone, signature))]:
        repeated = replace(alone, earlier=(alone,))
        if len(failures) == runs and (outcome := fresh_failure(cached, repeated, signature)):
            return Recurrence(repeated, outcome)
        return Recurrence(alone, failures[0], len(failures) / (runs + 1))
    others = [other.without_earlier() for other in history if other is not program]
    related = [other for other in others if not set(other.ops).isdisjoint(program.ops)]
    twins = [other for other in related if _are_twins(other, program)]
    for earlier in dict.fromkeys(map(tuple, (program.earlier, twins, related, others))):
        if earlier and (outcome := fresh_failure(cached, replace(alone, earlier=earlier), signature)):
            return Recurrence(replace(alone, earlier=earlier), outcome)
    return None


def fewer_earlier(cached: CachedChecker, found: Recurrence) -> Recurrence | None:
    """The case with some of its earlier calls left out, if it still fails in a new process."""
    earlier, signature = found.program.earlier, FailureSignature.of(found.outcome)
    half = len(earlier) // 2
    parts = [earlier[:half], earlier[half:]] if half else []
    if 2 < len(earlier) <= 4:
        parts += [earlier[:index] + earlier[index + 1 :] for index in range(len(earlier))]
    for part in parts:
        if outcome := fresh_failure(cached, program := replace(found.program, earlier=part), signature):
            return Recurrence(program, outcome)
    return None


def failure_rate(cached: CachedChecker, program: Program, signature: FailureSignature) -> float:
    """The share of runs that fail. Few are spent on a case that fails each time."""
    if cached.fatal and cached.tries == 1:
        return 1.0
    first, most = (1, _SLOW_RUNS * 2) if cached.slow else (_RATE_RUNS // 4, _RATE_RUNS)
    results = [failure(cached, program, signature) is not None for _ in range(first)]
    if cached.tries > 1 or not all(results):
        results += [failure(cached, program, signature) is not None for _ in range(most - first)]
    return sum(results) / len(results)


def _are_twins(first: Program, second: Program) -> bool:
    """Whether they differ in nothing but attributes, types and values."""
    return all(
        [part(item) for item in items(first)] == [part(item) for item in items(second)]
        for items, part in (
            (lambda program: program.nodes, lambda node: node.op),
            (lambda program: program.inputs.values(), lambda tensor: tensor.shape),
        )
    )


def mirrored(earlier: Program, old: Program, new: Program) -> Program:
    """Apply to an earlier call the change that made `old` into `new`, if it has the same shapes as `old`.

    A cache with too coarse a key confuses two calls only while they stay alike.
    """
    if not _are_twins(earlier, old) or len(new.nodes) != len(old.nodes):
        return earlier
    names = dict(zip(earlier.inputs, old.inputs, strict=True))
    for own, other in zip(earlier.nodes, old.nodes, strict=True):
        names.update(zip(own.outputs, other.outputs, strict=False))
    earlier = earlier.renamed(lambda name: names.get(name, name))
    inputs = {}
    for name, tensor in new.inputs.items():
        own_tensor, before = earlier.inputs.get(name), old.inputs.get(name)
        if own_tensor is None or before is None or len(tensor.shape) != len(before.shape):
            inputs[name] = tensor
            continue
        for axis, extent in enumerate(tensor.shape):
            own_tensor = with_extent(own_tensor, axis, extent)
        alike = (own_tensor.dtype, own_tensor.layout) == (before.dtype, before.layout)
        inputs[name] = tensor if alike and not own_tensor.constant else own_tensor
    nodes = []
    for own, was, now in zip(earlier.nodes, old.nodes, new.nodes, strict=True):
        differing = {key for key in {*own.args, *was.args} if own.args.get(key) != was.args.get(key)}
        args = {key: arg for key, arg in now.args.items() if key not in differing}
        nodes.append(
            replace(now, args=args | {key: arg for key, arg in own.args.items() if key in differing})
        )
    return replace(new, inputs=inputs, nodes=tuple(nodes), earlier=())
