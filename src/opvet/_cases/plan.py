"""The order of a sweep's cases: which sources there are, and the share that each gets."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .._backends import Description
from .._dialects.features import FEATURES
from .._errors import UsageError
from .._program import Program, recipes
from . import borrowed, cover, giant, graphs
from .case import CaseSource, Selection, SweepCase
from .equivalents import has_equivalents
from .families import FAMILIES
from .names import dtypes_named, operators_named
from .schedule import interleave
from .variations import deployed


@dataclass(frozen=True)
class SweepRequest:
    """The options of `opvet sweep` that choose its cases, as the user wrote them."""

    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    like: Path | None = None
    giant: bool = False
    cases: int | None = None


@dataclass(frozen=True)
class SweepPlan:
    """The sequence of cases that a sweep checks. It may be endless."""

    selection: Selection
    sources: Sequence[tuple[float, CaseSource]]  # each with its share of the cases
    notes: tuple[str, ...] = ()
    fit: Callable[[Iterator[SweepCase]], Iterator[SweepCase]] = iter  # adapts the cases to the backend
    portable: bool = False  # whether each case's `build` can be pickled, so that another process may call it

    def cases(self) -> Iterator[SweepCase]:
        return self.fit(interleave((share, source.stream(self.selection)) for share, source in self.sources))

    def operators(self) -> set[str]:
        """The selected operators that the plan has cases for."""
        known = (op for _, source in self.sources for op in source.operators(self.selection.dialect))
        return set(filter(self.selection.wants_op, known))


def fingerprint() -> str:
    """A digest of the code that decides which case each place holds. A journal's places need the same one."""
    files = sorted(Path(__file__).parent.rglob("*.py"), key=Path.as_posix)
    code = b"".join(path.read_bytes() for path in (*files, Path(recipes.__file__)))
    return hashlib.sha256(code.replace(b"\r", b"")).hexdigest()[:8]  # Windows has other line ends


def plan(
    request: SweepRequest,
    backend: Description,
    seed: int,
    model: Program | None = None,
    deadline: float = math.inf,
) -> SweepPlan:
    """Plan a sweep. `model` is the one that `--like` names. Raises UsageError if a name selects nothing."""
    dialect = backend.dialect
    families = cover.source("families", FAMILIES)
    sources = [(6.0, families)]
    if model:
        sources.append((18.0, borrowed.of_model(model)))
    names = [name for name in request.ops if name.lower() not in graphs.NAMES]
    ops, foreign = operators_named(names, dialect, [*(source for _, source in sources), borrowed.STANDARD])
    if model:
        ops = frozenset(op for op in model.ops if ops is None or op in ops)
    equivalents = request.cases is None and not request.giant and has_equivalents(backend)
    selection = Selection(dialect, seed, ops, dtypes_named(request.dtypes), equivalents)
    note = f"Left out, as this backend runs {FEATURES[dialect].framework} operators: {', '.join(foreign)}."
    notes = (note,) if foreign else ()
    if request.giant:
        if not FEATURES[dialect].has_giant_cases:
            raise UsageError(
                "--giant builds and compares its tensors on the device, which takes PyTorch. "
                "Choose a backend such as torch:cuda."
            )
        return SweepPlan(selection, [(1.0, giant.source(deadline))], notes)
    fit = partial(deployed.as_deployed, backend, selection)
    portable = not (model or backend.lowers)
    around = len(names) < len(request.ops)
    if around and not names:
        return SweepPlan(selection, [(1.0, graphs.source(around))], notes, fit, portable)
    alone = not any(next(source.cases(selection), None) for _, source in sources)
    patient, described = alone or request.cases is not None, frozenset(families.operators(dialect))
    sources.append(
        (FEATURES[dialect].sample_share, borrowed.installed(dialect, deadline, patient, described))
    )
    # Where each kernel is generated anew, a graph costs several cases, and few operators would be reached.
    fused = 1.2 if backend.keeps_kernels and not around else 3.5
    sources.append((fused if backend.fuses or around else 0.55, graphs.source(around)))
    return SweepPlan(selection, sources, notes, fit, portable)
