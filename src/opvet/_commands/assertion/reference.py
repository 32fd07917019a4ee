"""Records what the user's reference function does with copies of the arguments."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from ..._dialects.aten.arrays import is_representable, storage_of
from ..._dialects.aten.record import record
from ..._errors import UsageError, first_line
from ..._program import Program
from .escapes import CURE, Escape, Escapes, gathered, linearised, nudged
from .memory import form_of
from .trees import Path, Tree, tree_of

RESULT, ARGUMENTS, GRADIENTS = "result", "arguments", "gradients"  # the first step of each path

_MOST_FLOATS = 64  # that leave PyTorch; the reference runs once more for each


@dataclass(frozen=True, eq=False)
class Expectation:
    """What the kernel must do: a Program for its tensors, and plain values for the other leaves."""

    program: Program
    tree: Tree  # the result, and the arguments and their gradients afterwards
    leaves: Mapping[Path, Any]  # of that tree
    outputs: Mapping[str, Sequence[Path]]  # the leaves that each output of the Program stands for
    untouched: frozenset[Path]  # the leaves that are still the arguments' own
    escaped: bool  # whether floats left PyTorch, so that a float among the leaves may have rounding errors


def input_name(place: int) -> str:
    """The Program's name for the tensor at this place among the arguments."""
    return f"argument{place}"


def everything(result: Any, arguments: Tree, gradients: Mapping[int, Any]) -> Tree:
    """One tree of all that a call can produce or change."""
    parts: dict[Hashable, Tree] = {
        RESULT: tree_of(result),
        ARGUMENTS: tree_of(arguments.value, holders=True),
        GRADIENTS: tree_of(gradients),
    }
    return Tree(None, "dict", parts)


def expectation(reference: Callable[..., Any], arguments: Tree) -> Expectation:
    """Record the reference. `arguments` is the tree of `(args, kwargs)`. Raises UsageError."""
    first = _ReferenceCall(reference, arguments)
    if apart := first.accumulated:
        first = _ReferenceCall(reference, arguments, apart)
    floats = first.escapes.floats
    if not first.computed or not 0 < len(floats) <= _MOST_FLOATS:
        return first.expectation
    # Python's arithmetic on floats from `.item()` is not recorded, so its slopes are measured instead.
    slopes: dict[Path, list[float]] = {path: [] for path in first.computed}
    for place, escape in enumerate(floats):
        values = nudged(floats, place)
        moved = _ReferenceCall(reference, arguments, apart, values).computed
        for path, value in first.computed.items():
            slope = (moved.get(path, value) - value) / (values[place] - escape.value)
            slopes[path].append(slope if not slope or first.escapes.is_current(escape) else math.nan)
    known = {path: each for path, each in slopes.items() if all(map(math.isfinite, each))}
    return _ReferenceCall(reference, arguments, apart, slopes=known).expectation


class _ReferenceCall:
    """One recorded call of the reference.

    `apart` are the tensors to whose gradients `backward` adds. The recorder would not see that sum.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        arguments: Tree,
        apart: Sequence[int] = (),
        floats: Sequence[float] = (),
        slopes: Mapping[Path, Sequence[float]] | None = None,
    ) -> None:
        self.escapes, self._slopes = Escapes(floats), slopes or {}
        self._apart = apart
        self.computed: dict[Path, float] = {}  # the floats that are no element of a tensor
        self._stands_for: list[Sequence[Path]] = []
        try:
            is_module = isinstance(reference, torch.nn.Module)
            self._reference = copy.deepcopy(reference).cpu() if is_module else reference  # type: ignore[attr-defined]
            self._copies = tree_of(_on_host(arguments), holders=True)
            given = self._copies.tensors()
            names = [(input_name(place), tensor) for place, tensor in enumerate(given)]
            recording = record(self._run, given, names=names)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"The reference does not run on CPU copies of the arguments: {first_line(error)}. "
                "Pass it every tensor as an argument, and take the device from those."
            ) from error
        if recording.left_out:  # those results would bring their own rounding errors
            reason = min(calls.reason for calls in recording.left_out)
            raise UsageError(f"The reference cannot be computed in float64: {reason}. {CURE}")
        outputs = dict(zip(recording.program.outputs, self._stands_for, strict=True))
        constants = (paths[0] for name, paths in outputs.items() if name in recording.program.inputs)
        self.accumulated = [cast(int, path[1]) for path in constants if path[0] == GRADIENTS]
        escaped = bool(self.escapes.floats)
        self.expectation = Expectation(
            recording.program, self._tree, self._leaves, outputs, self._kept, escaped
        )

    def _run(self, *given: torch.Tensor) -> list[torch.Tensor]:
        """Gives a tensor for each leaf, or group of leaves, that the judge is to rule on."""
        before = {path: (leaf, _state(leaf)) for path, leaf in self._copies.leaves((ARGUMENTS,))}
        gradients = [_gradient(tensor) for tensor in given]
        args, kwargs = self._copies.value
        earlier = {given[place]: given[place].grad for place in self._apart}
        for tensor in earlier:
            tensor.grad = None
        with self.escapes:
            result = self._reference(*args, **kwargs)
        for tensor, gradient in earlier.items():
            if gradient is not None and tensor.grad is not None:
                tensor.grad = gradient + tensor.grad
        changed = (place for place, tensor in enumerate(given) if _gradient(tensor) != gradients[place])
        self._tree = everything(result, self._copies, {place: given[place].grad for place in changed})
        leaves = dict(self._tree.leaves())
        self._kept = frozenset(
            path
            for path, (leaf, state) in before.items()
            if leaves.get(path) is leaf and _state(leaf) == state
        )
        # The recorder puts back what was written to, also in an array.
        self._leaves = {
            at: each.copy() if isinstance(each, np.ndarray) else each for at, each in leaves.items()
        }
        return self._outputs({path: leaf for path, leaf in leaves.items() if path not in self._kept}, given)

    def _outputs(self, leaves: Mapping[Path, Any], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        sources = self.escapes.sources(leaves)
        found: list[tuple[torch.Tensor, Sequence[Path]]] = []
        elements: dict[int, dict[Path, Escape]] = {}
        for path, leaf in leaves.items():
            if isinstance(leaf, torch.Tensor):
                found.append((leaf, [path]))
            elif path in sources and isinstance(leaf, np.ndarray | np.generic):
                found.append((sources[path].tensor, [path]))
            elif path in sources:
                elements.setdefault(id(sources[path].tensor), {})[path] = sources[path]
            elif isinstance(leaf, float):
                self.computed[path] = leaf
                if path in self._slopes:
                    found.append((linearised(leaf, self.escapes.floats, self._slopes[path]), [path]))
        self.escapes.require_returned(sources, bool(self.computed))
        found += [(gathered(list(group.values())), list(group)) for group in elements.values()]
        outputs: list[torch.Tensor] = []
        taken = set(map(id, given))
        for tensor, paths in found:
            if not is_representable(tensor):
                raise UsageError("Only dense tensors can be judged. Have both functions return dense ones.")
            # Each needs a name of its own in the Program, since the function's need not be one tensor.
            outputs.append(torch.ops.aten.alias(tensor) if id(tensor) in taken else tensor)
            taken.add(id(tensor))
            self._stands_for.append(paths)
        return outputs


def _state(leaf: Any) -> object:
    """What shows that an argument has changed. A tensor's values are followed by the Program."""
    if isinstance(leaf, torch.Tensor):
        return form_of(leaf)
    return (leaf.shape, leaf.tobytes()) if isinstance(leaf, np.ndarray) else None


def _gradient(tensor: torch.Tensor) -> object:
    gradient = tensor.grad if tensor.is_leaf else None
    return None if gradient is None else (gradient._cdata, gradient._version)


def _on_host(arguments: Tree) -> Any:
    """Copies with the same strides, which share memory wherever the originals do."""
    storages: dict[int, Any] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        plain = tensor.detach().resolve_conj().resolve_neg()
        if (key := storage_of(tensor) if plain.is_set_to(tensor) else id(tensor)) not in storages:
            own = plain.untyped_storage()
            storages[key] = own.clone() if own.device.type == "cpu" else own.cpu()
        view = torch.empty(0, dtype=plain.dtype, device="cpu")
        view.set_(storages[key], plain.storage_offset(), plain.shape, plain.stride())
        if tensor.is_leaf and tensor.grad is not None:
            view.grad = tensor.grad.detach().to("cpu", copy=True)
        return view.requires_grad_(tensor.requires_grad)

    leaves = {id(leaf): leaf for _, leaf in arguments.leaves() if not isinstance(leaf, np.ndarray)}
    made = {key: copied(leaf) if isinstance(leaf, torch.Tensor) else leaf for key, leaf in leaves.items()}
    return copy.deepcopy(arguments.value, made)
