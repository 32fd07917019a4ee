"""A borrowed sample, and how to choose a few varied ones from many."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..._dialects import dialect, try_evaluate
from ..._errors import InvalidProgram, NoReference
from ..._program import GRADIENT, Program, Ref
from ..variations import main_input


@dataclass(frozen=True, eq=False)
class BorrowedSample:
    """One valid call from a test suite or a model. Its Program is loaded on first use."""

    op: str
    dtype: str  # of the main operand
    dtypes: tuple[str, ...]  # that the main operand may have instead
    load: Callable[[], Program | None]

    @staticmethod
    def of(program: Program, dtypes: Sequence[str]) -> BorrowedSample:
        name = main_input(program)
        if name is None:  # a factory
            results = dialect(program.dialect).evaluate(program).values
            return BorrowedSample(program.ops[0], next(iter(results.values())).dtype, (), lambda: program)
        return BorrowedSample(program.ops[0], program.inputs[name].dtype, tuple(dtypes), lambda: program)

    @cached_property
    def program(self) -> Program | None:
        """Always the same object, because `variations.extents` caches by its identity."""
        return self.load()

    def __getstate__(self) -> dict[str, object]:
        """A pickled sample leaves its Program behind. The process that gets it loads its own."""
        return {key: value for key, value in vars(self).items() if key != "program"}


def single_calls(program: Program) -> Iterator[Program]:
    """Each node as a Program of its own, with the reference's values as its inputs."""
    language = dialect(program.dialect)
    try:
        trace = language.trace(program) if len(program.nodes) > 1 else None
    except (InvalidProgram, NoReference):
        return
    for index, node in enumerate(program.nodes):
        call = trace.cut([index]) if trace else program
        if call is not None and node.op != GRADIENT and call.outputs:
            inputs = {name: replace(tensor, requires_grad=False) for name, tensor in call.inputs.items()}
            yield replace(call, inputs=inputs, nodes=(replace(node, name="", no_grad=False),))


def has_answer(program: Program) -> bool:
    """Whether the reference can evaluate the Program."""
    return try_evaluate(program) is not None


def features(program: Program) -> frozenset[str]:
    """The traits of a call's arguments, as strings, for comparing calls of one operator."""
    node = program.nodes[0]
    found = {f"overload {node.variant}"}
    for key, arg in node.args.items():
        if isinstance(arg, Ref):
            tensor = program.inputs[arg.name]
            found |= {f"{key} given", f"{key} {tensor.dtype}", f"{key} of rank {len(tensor.shape)}"}
            if tensor.size <= 8 and tensor.dtype.startswith("int"):
                found.add(f"{key}={tensor.values.tolist()}")
        else:
            found |= {f"{key} given", f"{key}={arg!r}"}
    return frozenset(found)


def most_unlike(programs: Sequence[Program], count: int) -> list[Program]:
    """Choose up to `count` calls greedily, each with the most new features. Trivial calls come last."""
    waiting = {place: features(program) for place, program in enumerate(programs)}
    substantial = [
        min((tensor.size for tensor in p.inputs.values()), default=1) > 0 and p.elements > 3 for p in programs
    ]
    seen: set[str] = set()
    chosen: list[Program] = []
    while waiting and len(chosen) < count:
        merit = {place: len(own - seen) + 3 * substantial[place] for place, own in waiting.items()}
        best = max(merit, key=merit.__getitem__)
        own = waiting.pop(best)
        if (own - seen or len(chosen) < count // 3) and has_answer(programs[best]):
            chosen.append(programs[best])
            seen |= own
    # A random operator has an answer only when it is empty, and is not checked by that.
    return chosen if any(map(_gives_elements, chosen)) else []


def _gives_elements(program: Program) -> bool:
    return any(value.data.size for value in dialect(program.dialect).evaluate(program).values.values())
