"""An ATen case as an exported program, whose every node remembers the node of the case that it came from.

The runtimes that start from `torch.export` share this: ExecuTorch and LiteRT.
"""

from __future__ import annotations

import ast
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch.fx._pytree import tree_flatten_spec

from .. import aten_case, user_model
from ..cases import AtenCase, AtenInput

_STORAGE_READERS = ("aten.as_strided", "aten.resize", "aten.set")
_KEPT, _KEPT_BYTES = 48, 1 << 22
_Made = TypeVar("_Made")


class Declined(NotImplementedError):
    """Some nodes of a case cannot run here. A pack goes on without the cases that hold them."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        self.left_out = [[index, reason] for index, reason in reasons.items() if index >= 0]


@dataclass(frozen=True)
class Dataflow:
    """The variables that one statement of a case's source reads and writes."""

    reads: frozenset[str]
    writes: frozenset[str]


@dataclass(frozen=True)
class Exported:
    """A case after `torch.export`."""

    program: torch.export.ExportedProgram
    # What its method is called with: the place of one of the case's inputs, or a plain value in a list.
    arguments: Sequence[Any]
    steps: Mapping[int, Dataflow] = field(default_factory=dict)  # by node; none for a user's own file


class Recent(Generic[_Made]):
    """What the latest cases were lowered to, or their refusals. Shrinking feeds one graph many values."""

    def __init__(self, size: Callable[[_Made], int]) -> None:
        self._size = size  # in bytes
        self._made: OrderedDict[str, _Made | Exception] = OrderedDict()

    def get(self, case: AtenCase, options: Mapping[str, Any], make: Callable[[], _Made]) -> _Made:
        """What `make` gives or raises. It is called for each user's file, since that may change."""
        if "file" in case or "giant" in case:
            return make()
        modes = [case.get(key) for key in ("source", "results", "whole", "fallback", "want_kernel")]
        key = repr((modes, sorted(options.items()), signature(case)))
        if (made := self._made.pop(key, None)) is None:
            try:
                made = make()
            except Exception as error:
                made = error
        if isinstance(made, Exception) or self._size(made) <= _KEPT_BYTES:
            self._made[key] = made
            if len(self._made) > _KEPT:
                self._made.popitem(last=False)
        if isinstance(made, Exception):
            raise made.with_traceback(None)
        return made


def signature(case: AtenCase) -> str:
    """A digest of all that export fixes of a case's arguments: types, shapes, weights and numbers."""
    digest = hashlib.sha256(repr([case.get(key) for key in ("numbers", "keywords", "form")]).encode())
    for entry in case["inputs"]:
        values, constant = entry["values"], is_constant(entry)
        digest.update(
            repr((values.shape, values.dtype, constant, entry.get("dynamic"), "strides" in entry)).encode()
        )
        digest.update(values.tobytes() if constant else b"")
    return digest.hexdigest()


def tensors_of(case: AtenCase) -> list[torch.Tensor]:
    """The inputs of a case. They are contiguous, as every tensor between two kernels of these runtimes is."""
    tensors = [aten_case.to_torch(entry["values"].copy()) for entry in case["inputs"]]
    for place, entry in enumerate(case["inputs"]):
        if "file" in case and "strides" in entry and entry["values"].ndim == 4:
            channels_last = tensors[place].contiguous(memory_format=torch.channels_last)
            if tuple(entry["strides"]) == channels_last.stride():
                tensors[place] = channels_last
    return tensors


def is_constant(entry: AtenInput) -> bool:
    """Whether an input is exported as a weight."""
    return bool(entry.get("constant")) and not entry.get("written")


def origin(node: torch.fx.Node) -> int:
    """The index of the case's node that this one came from; -1 if it is not known."""
    # A pass may insert a cast that has no history. Its neighbours have one.
    for near in (node, *node.users, *node.all_input_nodes):
        for path, _ in (near.meta.get("nn_module_stack") or {}).values():
            if path.startswith("node_"):
                return int(path[len("node_") :])
    return -1


class _Statement(torch.nn.Module):
    """Runs one statement. It is a module, because the passes of export keep a node's module path."""

    def __init__(self, statement: ast.stmt) -> None:
        super().__init__()
        self._code = compile(ast.Module([statement], []), "<case>", "exec")

    def forward(self, scope: dict[str, Any]) -> None:
        exec(self._code, scope)


class _Case(torch.nn.Module):
    def __init__(self, case: AtenCase, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        function: Any = ast.parse(case["source"]).body[0]
        *statements, last = function.body
        self._returned = compile(ast.Expression(last.value), "<case>", "eval")
        names, count = [parameter.arg for parameter in function.args.args], len(tensors)
        self._names, self._numbers = names[:count], dict(zip(names[count:], case.get("numbers", ())))
        self._constant = [is_constant(entry) for entry in case["inputs"]]
        for place in itertools.compress(itertools.count(), self._constant):
            self.register_buffer(f"constant_{place}", tensors[place])
        indices = (index for index in itertools.count() if index not in case.get("silent", ()))
        self._statements = dict(zip(indices, statements))
        for index, statement in self._statements.items():
            self.add_module(f"node_{index}", _Statement(statement))

    def steps(self) -> dict[int, Dataflow]:
        def names(statement: ast.stmt, use: type) -> frozenset[str]:
            found = (part for part in ast.walk(statement) if isinstance(part, ast.Name))
            return frozenset(name.id for name in found if isinstance(name.ctx, use))

        return {
            index: Dataflow(names(statement, ast.Load), names(statement, ast.Store))
            for index, statement in self._statements.items()
        }

    def forward(self, *fed: torch.Tensor) -> Any:
        scope: dict[str, Any] = {"torch": torch, "device": torch.device("cpu"), **self._numbers}
        remaining = iter(fed)
        for place, name in enumerate(self._names):
            scope[name] = getattr(self, f"constant_{place}") if self._constant[place] else next(remaining)
        for index in self._statements:
            try:
                getattr(self, f"node_{index}")(scope)
            except Exception as error:
                raise Declined({index: f"it does not export: {error}"}) from None
        return eval(self._returned, scope)


def export(case: AtenCase, tensors: Sequence[torch.Tensor]) -> Exported:
    """Raises NotImplementedError for a case that cannot be exported."""
    _require_inference(case)
    with torch.no_grad():
        return _export_file(case, tensors) if "file" in case else _export_source(case, tensors)


def module_of(case: AtenCase, tensors: Sequence[torch.Tensor]) -> tuple[torch.nn.Module, list[int]]:
    """For a converter that exports by itself: a module, and the places of the inputs that it takes."""
    _require_inference(case)
    if "file" in case:
        return _file_module(case, tensors), list(range(len(tensors)))
    return _Case(case, tensors), [at for at, entry in enumerate(case["inputs"]) if not is_constant(entry)]


def _require_inference(case: AtenCase) -> None:
    if case["backward"] or "giant" in case:
        raise NotImplementedError("this runtime is checked for inference, on tensors that fit the host")
    views = "file" not in case and any("strides" in entry for entry in case["inputs"])
    if views and any(op.startswith(_STORAGE_READERS) for op in case["ops"]):
        raise NotImplementedError("it addresses the storage of a view, and this runtime takes no views")


def _export_source(case: AtenCase, tensors: Sequence[torch.Tensor]) -> Exported:
    module = _Case(case, tensors)
    fed = [place for place, entry in enumerate(case["inputs"]) if not is_constant(entry)]
    shapes: Any = torch.export.ShapesCollection()
    for place in fed:
        # The bound lies above the extent, so that the runtime has to resize.
        if axes := case["inputs"][place].get("dynamic"):
            bounds = {axis: 2 * tensors[place].shape[axis] + 3 for axis in axes}
            shapes[tensors[place]] = {axis: torch.export.Dim.AUTO(max=most) for axis, most in bounds.items()}
    program = torch.export.export(
        module, tuple(tensors[place] for place in fed), dynamic_shapes=shapes if len(shapes) else None
    )
    unsized = [node for node in program.graph.nodes if _has_unknown_extent(node.meta.get("val"))]
    if unsized:
        raise Declined({origin(node): "the shape of its result depends on data" for node in unsized})
    return Exported(program, fed, module.steps())


def _has_unknown_extent(value: Any) -> bool:
    extents = (extent for tensor in user_model.tensors_of(value) for extent in tensor.shape)
    return any(isinstance(extent, torch.SymInt) and extent.node.hint is None for extent in extents)


def _export_file(case: AtenCase, tensors: Sequence[torch.Tensor]) -> Exported:
    if case["file"].lower().endswith(".pt2"):  # it is lowered as it stands, with its dynamic axes
        with open(case["file"], "rb") as file:
            program = torch.export.load(file)
        own = program.example_inputs and user_model.Arguments(*program.example_inputs)
        call = user_model.arguments_for(case, own, tensors)
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        leaves = tree_flatten_spec((call.args, call.kwargs), program.call_spec.in_spec)
        return Exported(program, [places.get(id(leaf), [leaf]) for leaf in leaves])
    return Exported(torch.export.export(_file_module(case, tensors), tuple(tensors)), range(len(tensors)))


def _file_module(case: AtenCase, tensors: Sequence[torch.Tensor]) -> torch.nn.Module:
    model, own = user_model.open_file(case["file"])
    aten_case.restore(user_model.state_of(model), case["state"])
    return user_model.FlatModel(model, user_model.arguments_for(case, own, tensors))
