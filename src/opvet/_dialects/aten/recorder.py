"""The dispatch mode that makes a node of each call."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..._errors import InvalidProgram, NoReference
from ..._program import GRADIENT, Arg, Node, Program, Ref, Tensor
from ...guard._dynamo import hide_from_dynamo
from ..loading import LeftOut
from . import kernels, registry
from .arrays import (
    blocks_of,
    flatten,
    from_numpy,
    is_representable,
    snapshot,
    storage_of,
    tensors_in,
    to_numpy,
)
from .call_sites import DIRECT, live_via
from .mode import Mode
from .schema import REQUIRES_GRAD, lookup, to_symbol, without_defaults, written

# With these keys off, a dispatch mode sees `linear` and `scaled_dot_product_attention` as the user
# called them, not the kernels that the CPU picks for them.
_AUTOGRAD_KEYS = [
    getattr(torch._C.DispatchKey, name)
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
]


@dataclass(frozen=True, eq=False)
class Recording:
    """What `record` gives."""

    program: Program
    places: tuple[int, ...]  # of the Program's outputs among the tensors that the function returned
    left_out: tuple[LeftOut, ...]
    names: Mapping[int, str]  # of the Program's inputs, by the `_cdata` of the tensor that each was made of
    # Each tensor that was written to, and what it then held.
    writes: Sequence[tuple[torch.Tensor, np.ndarray]]
    changed: frozenset[str]  # the inputs whose memory was written to
    stand_ins: frozenset[str] = frozenset()  # the constants that hold the results of those calls
    lines: Mapping[str, str] = field(default_factory=dict)  # of the source code, by `Node.key`

    @property
    def frozen(self) -> dict[str, int]:
        """How many calls were left out, by reason."""
        return {calls.reason: calls.count for calls in self.left_out}


@contextlib.contextmanager
def autograd(enabled: bool) -> Iterator[None]:
    """Turn autograd's dispatch keys on or off for a block."""
    with contextlib.ExitStack() as stack:
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, not enabled))
        yield


class Recorder(Mode):
    """Makes a node of each call while it is active. `record` explains the arguments."""

    def __init__(
        self,
        given: Sequence[torch.Tensor],
        names: Sequence[tuple[str, torch.Tensor]],
        scope: Callable[[], str],
        private: bool,
        leaves: bool,
        line: Callable[[], str] = str,
    ) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.inputs: dict[str, Tensor] = {}
        self.left_out: Counter[LeftOut] = Counter()
        self._scope, self._private, self._leaves = scope, private, leaves
        self._line, self._lines = line, dict[str, str]()
        self._lost: dict[int, torch.Tensor] = {}  # what calls that were left out gave or changed, by storage
        self._stand_ins: set[str] = set()
        self._given = {tensor._cdata: place for place, tensor in enumerate(given)}
        self._preferred = {tensor._cdata: f"x{place or ''}" for place, tensor in enumerate(given)}
        self._preferred |= {tensor._cdata: name for name, tensor in reversed(names)}
        self._places: dict[str, int] = {}  # of the inputs among the arguments
        # The name of each tensor, by its address. Holding the tensor keeps the address from being reused.
        self._known: dict[int, tuple[str, torch.Tensor]] = {}
        self._used: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._tracked: set[str] = set()  # the values known to require a gradient
        self._shared: dict[int, list[tuple[str, torch.Tensor]]] = {}  # inputs not yet copied, by storage
        self._overwritten: list[tuple[torch.Tensor, np.ndarray]] = []
        self._first_names: dict[int, str] = {}
        self._changed: set[str] = set()
        self._arguments: dict[str, torch.Tensor] = {}  # the inputs that are no constants

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") and "Nested" not in kind.__name__ for kind in types):
            return NotImplemented  # a wrapper, such as a quantised weight: its own calls are recorded instead
        live = not self._leaves and not torch.is_inference_mode_enabled()
        with autograd(True) if live else contextlib.nullcontext(), torch._C.DisableTorchFunction():
            return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        op = f"{func.namespace}.{func._opname}"
        variant = func._schema.overload_name
        try:
            declared = lookup(op, variant)
        except InvalidProgram:
            if "Tensor" not in str(func._schema):  # a profiler's mark, or the like
                return func(*args, **kwargs)
            if _only_calls_others(func):
                with self, autograd(self._leaves):
                    return func.decompose(*args, **kwargs)
            changed = [
                arg.alias_info is not None and arg.alias_info.is_write for arg in func._schema.arguments
            ]
            targets = [arg for arg, writes in zip(args, changed, strict=False) if writes]
            return self._leave_out(op, "is a custom operator", lambda: func(*args, **kwargs), targets)
        values = dict(zip(declared.positional, args, strict=False)) | dict(kwargs)
        name = registry.stem(op)
        if (chosen := registry.entry(name).kernels) and chosen():
            variant += f"@{chosen()}"

        def run() -> Any:
            return kernels.native(name, declared, values)

        if name == "lift_fresh" or not (
            declared.writes or any("Tensor" in kind for kind in declared.returns)
        ):
            return run()  # a literal, or a number such as `.item()`, which later calls hold as an argument
        if name.removeprefix("new_").startswith("empty"):
            return run().zero_()
        try:
            given = without_defaults(declared, {key: self.argument(value) for key, value in values.items()})
            node = Node(op, given, (), variant, no_grad=not torch.is_grad_enabled())
        except NoReference as error:
            draws = func.namespace == "aten" and any(isinstance(v, torch.Generator) for v in values.values())
            return self._leave_out(op, str(error), run, [values.get(key) for key in declared.writes], draws)
        targets = [values.get(key) for key in (declared.writes if declared.reshapes else written(node))]
        self._before_writing(targets)
        state = torch.get_rng_state() if declared.seeded else None
        result = run()
        if state is not None and not torch.equal(state, torch.get_rng_state()):
            return self._leave_out(op, "is random", lambda: result, targets, func.namespace == "aten")
        if not all(map(is_representable, tensors_in(result))):
            return self._leave_out(op, "gives a tensor that is not dense", lambda: result, targets)
        if (
            op == "aten.detach"
            and self.nodes
            and not self.nodes[-1].reads
            and self.nodes[-1].outputs == node.reads
        ):
            # Under a dispatch mode PyTorch itself detaches what a factory function has just made.
            self._known[result._cdata] = node.reads[0], result
        else:
            self.add(node, flatten(result))
        return result

    def add(self, node: Node, results: Sequence[Any]) -> None:
        """Append a node, with a new name for each tensor among its results."""
        stem = registry.stem(node.op).strip("_")
        outputs = tuple(self._bind(item, stem) if isinstance(item, torch.Tensor) else "" for item in results)
        via = DIRECT if self._leaves else live_via(node.op) if self._private else ""
        self.nodes.append(replace(node, outputs=outputs, name=self._scope(), via=via))
        self._lines[self.nodes[-1].key] = self._line()

    def _leave_out(
        self, op: str, why: str, run: Callable[[], Any], targets: Sequence[Any], random: bool = False
    ) -> Any:
        """Run a call without making a node. What it gives or changes becomes a constant when it is read."""
        self._before_writing(targets)
        self.left_out[LeftOut(op, f"{op} {why}", random)] += 1
        result = run()
        self.forget(list(tensors_in(targets)))
        self._lost |= {storage_of(x): x for x in tensors_in([result, *targets]) if is_representable(x)}
        return result

    def forget(self, tensors: Sequence[torch.Tensor]) -> None:
        """Treat whatever shares memory with these tensors as a new constant when it is next read."""
        storages = {storage_of(tensor) for tensor in tensors if is_representable(tensor)}
        if storages:
            self._known = {
                key: entry for key, entry in self._known.items() if storage_of(entry[1]) not in storages
            }

    def argument(self, value: Any) -> Arg:
        """A value as a node's argument. Raises NoReference for one that a Program cannot hold."""
        if isinstance(value, torch.Tensor):
            return Ref(self._name_of(value))
        if isinstance(value, (list, tuple)):
            return tuple(map(self.argument, value))
        if isinstance(value, (torch.dtype, torch.device, torch.layout, torch.memory_format)):
            return to_symbol(value)
        if value is None or isinstance(value, (bool, int, float, complex, str)):
            return value
        raise NoReference(f"takes a {type(value).__name__}")

    def tensor_at(self, address: int) -> torch.Tensor:
        """The tensor behind a key of `Recording.names`."""
        return self._known[address][1]

    def _name_of(self, tensor: torch.Tensor) -> str:
        if tensor._cdata not in self._known:
            if not is_representable(tensor):
                raise NoReference("takes a tensor that is not dense")
            given = tensor._cdata in self._given
            name = self._bind(tensor, self._preferred.get(tensor._cdata, "constant"))
            self._places[name] = self._given.get(tensor._cdata, len(self._given))
            self.inputs[name] = snapshot(tensor, constant=not given, private=self._private)
            self._shared.setdefault(storage_of(tensor), []).append((name, tensor))
            self._arguments |= {name: tensor} if given else {}
            self._first_names.setdefault(tensor._cdata, name)
            self._tracked.discard(name)
            self._stand_ins.update([name] if storage_of(tensor) in self._lost else [])
        name = self._known[tensor._cdata][0]
        if tensor.requires_grad and name not in self._tracked and not self._leaves:
            self._tracked.add(name)
            if name in self.inputs:
                self.inputs[name] = replace(self.inputs[name], requires_grad=True)
            elif tensor.is_leaf:
                self.nodes.append(Node(REQUIRES_GRAD, {"self": Ref(name)}, (), name=self._scope()))
        return name

    def _bind(self, tensor: torch.Tensor, stem: str) -> str:
        name = stem
        while name in self._used:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._used.add(name)
        self._known[tensor._cdata] = name, tensor
        if tensor.requires_grad:
            self._tracked.add(name)
        return name

    def _before_writing(self, targets: Sequence[Any]) -> None:
        for target in filter(is_representable, tensors_in(targets)):
            for name, tensor in self._shared.pop(storage_of(target), ()):
                values = np.array(self.inputs[name].data)
                self.inputs[name] = replace(self.inputs[name], data=values)
                self._overwritten.append((tensor.detach(), values))
                self._changed.add(name)

    def restore(self) -> None:
        """Give the inputs that were written to their old values back."""
        for tensor, values in reversed(self._overwritten):
            with torch.inference_mode(tensor.is_inference()), contextlib.suppress(RuntimeError):
                tensor.data.copy_(from_numpy(values))

    def finish(self, results: Sequence[torch.Tensor]) -> Recording:
        """Build the Program. `results` are the tensors that the function returned."""
        places: dict[str, int] = {}
        for place, result in enumerate(results):
            if is_representable(result):
                places.setdefault(self._name_of(result), place)
        nodes, inputs = self.nodes, self.inputs
        if not any(node.op == GRADIENT for node in nodes):
            nodes = [replace(node, no_grad=False) for node in nodes if node.op != REQUIRES_GRAD]
            inputs = {name: replace(tensor, requires_grad=False) for name, tensor in inputs.items()}
        read = {name for node in nodes for name in node.reads} | places.keys()
        inputs = {name: inputs[name] for name in sorted(inputs, key=self._places.__getitem__) if name in read}
        given = {name: x for name, x in self._arguments.items() if name in inputs}
        written = {storage_of(tensor) for tensor, _ in self._overwritten}
        for name, block in zip(given, blocks_of(list(given.values()), written), strict=True):
            inputs[name] = replace(inputs[name], layout=replace(inputs[name].layout, block=block))
        writes = [(tensor, np.array(to_numpy(tensor))) for tensor, _ in self._overwritten]
        program = Program("aten", inputs, _named(nodes), tuple(places))
        left_out = tuple(replace(calls, count=count) for calls, count in self.left_out.items())
        names = {key: name for key, name in self._first_names.items() if name in inputs}
        return Recording(
            program,
            tuple(places.values()),
            left_out,
            names,
            writes,
            frozenset(self._changed),
            frozenset(self._stand_ins),
            self._lines,
        )


# A compiled model must not trace the recorder. PyTorch would prevent that itself, but for `Mode`.
hide_from_dynamo(Recorder.__torch_dispatch__)


def _only_calls_others(func: Any) -> bool:
    """Whether a library's operator is made of other operators, with no kernel of its own."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has("CompositeImplicitAutograd") and not any(
        map(has, ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1"))
    )


def _named(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Name each node by its module's path, with ":operator" and a number added where that is not unique."""
    calls = Counter(node.name for node in nodes)
    seen: Counter[str] = Counter()
    named = []
    for node in nodes:
        op = node.op.partition(".")[2]
        name = op if not node.name else node.name if calls[node.name] == 1 else f"{node.name}:{op}"
        seen[name] += 1
        named.append(replace(node, name=name if seen[name] == 1 else f"{name}#{seen[name]}"))
    return tuple(named)
