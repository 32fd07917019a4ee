"""ATen overloads that take their arguments by name, and applying a remedy to a call of one."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch

Args = dict[str, Any]
NUMBERS = frozenset({bool, int, float, complex})
_STATISTICS = ("running_mean", "running_var")  # written in training, though few schemas say so


class OperatorHandle:
    """An overload, to call by keyword. `faulty(args)` says whether a call meets the guard's trigger."""

    def __init__(self, overload: Any) -> None:
        arguments = overload._schema.arguments
        self.overload = overload
        self.name: str = overload._schema.name.split("::")[-1]
        self.names = [argument.name for argument in arguments]
        self.positional = [argument.name for argument in arguments if not argument.kwarg_only]
        self.operands = [at for at in range(len(self.positional)) if str(arguments[at].type) == "Tensor"]
        self.defaults = {argument.name: argument.default_value for argument in arguments}
        self.targets = [item.name for item in arguments if item.alias_info and item.alias_info.is_write]
        self.tags = {tag.name for tag in overload.tags}
        self.pointwise = "pointwise" in self.tags
        self.random = "nondeterministic_seeded" in self.tags
        self.stands_in = False  # whether this is the functional form of an in-place or `out=` call
        self.faulty: Callable[[Args], Any] = lambda args: False
        self._instead: Callable[[Args], Any] | None = None

    def __call__(self, /, **args: Any) -> Any:
        if self._instead is not None:
            return self._instead({**self.defaults, **args})
        positional, keywords = self.spread(args)
        return self.overload(*self.wrap_numbers(positional), **keywords)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Args:
        """The arguments of a call by name, with the defaults filled in."""
        return {**self.defaults, **dict(zip(self.positional, args)), **kwargs}

    def spread(self, args: Mapping[str, Any]) -> tuple[list[Any], Args]:
        """The reverse of `bind`: positional arguments and keywords."""
        keywords = {**self.defaults, **args}
        return [keywords.pop(name) for name in self.positional], keywords

    def wrap_numbers(self, args: Sequence[Any]) -> Sequence[Any]:
        """Numbers in a tensor's place as tensors, unless the operator takes them as they are."""
        numbers = [place for place in self.operands if type(args[place]) in NUMBERS]
        if not numbers or torch._C._should_allow_numbers_as_tensors(self.name):
            return args
        other = tensors_in(args)[0]
        return [
            torch.tensor(arg, dtype=torch.result_type(other, arg)) if place in numbers else arg
            for place, arg in enumerate(args)
        ]

    def written(self, args: Args) -> list[str]:
        """The names of the arguments that this call writes to."""
        statistics = [name for name in _STATISTICS if args.get(name) is not None and args.get("training")]
        return list(dict.fromkeys(self.targets + statistics))

    def sibling(self, overload: str) -> OperatorHandle:
        return operator(f"{self.overload.namespace}.{self.name}.{overload}")

    def with_trigger(self, faulty: Callable[[Args], Any]) -> OperatorHandle:
        twin = copy.copy(self)
        twin.faulty = faulty
        return twin

    def answered_by(self, instead: Callable[[Args], Any]) -> OperatorHandle:
        """A copy of the operator whose calls go to `instead`."""
        twin = copy.copy(self)
        twin._instead = instead
        return twin

    def on_meta(self, args: Args) -> Any:
        """The results' shapes, dtypes and strides. No kernel runs, and no mode sees it."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            described = map_tensors(_on_meta, args)
            if described.get("device") is not None:
                described["device"] = torch.device("meta")
            positional, keywords = self.spread(described)
            return self.overload(*self.wrap_numbers(positional), **keywords)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@cache
def operator(name: str) -> OperatorHandle:
    """Look up an overload such as "aten.mm.dtype", or "aten.mm" for the default. Raises LookupError."""
    namespace, packet, overload = (*name.split("."), "default", "")[:3]
    try:
        return OperatorHandle(getattr(getattr(getattr(torch.ops, namespace), packet), overload))
    except (AttributeError, RuntimeError):
        raise LookupError(f"PyTorch {torch.__version__} has no operator {name!r}") from None


def siblings(op: OperatorHandle, name: str) -> Iterator[OperatorHandle]:
    """The overloads of `name` that take the same operands, apart from any `out=` tensors."""
    packet = getattr(getattr(torch.ops, op.overload.namespace), name, None)
    for overload in packet.overloads() if packet else ():
        other = operator(f"{op.overload.namespace}.{name}.{overload}")
        if other.overload is not op.overload and _operands(other) == _operands(op):
            yield other


def _operands(op: OperatorHandle) -> list[tuple[str, str]]:
    arguments = op.overload._schema.arguments
    return [
        (item.name, str(item.type)) for item in arguments if not (item.kwarg_only and item.name in op.targets)
    ]


@cache
def _functional(overload: Any) -> OperatorHandle | None:
    op = OperatorHandle(overload)
    return next((other for other in siblings(op, op.name.rstrip("_")) if not other.targets), None)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in a value, which may be nested in lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [found for item in value for found in tensors_in(item)] if isinstance(value, (list, tuple)) else []


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """The value with `change` applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: map_tensors(change, item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [map_tensors(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


@cache
def parameters(function: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    """The names that a function needs, and whether it takes all others too."""
    found = inspect.signature(function).parameters.values()
    named = tuple(
        item.name for item in found if item.kind is item.POSITIONAL_OR_KEYWORD and item.default is item.empty
    )
    return named, any(item.kind is item.VAR_KEYWORD for item in found)


def call_with(function: Callable[..., Any], op: OperatorHandle, args: Args) -> Any:
    """Call a trigger or a remedy with the arguments that it names."""
    named, takes_all = parameters(function)
    chosen = dict(args) if takes_all else {name: args[name] for name in named if name in args}
    return function(op=op, **chosen) if "op" in named else function(**chosen)


def trigger_test(when: Callable[..., Any], op: OperatorHandle) -> Callable[[Args], bool]:
    """`when` as a test of named arguments. It is false for a call that lacks an axis or tensor it reads."""

    def test(args: Args) -> bool:
        try:
            return bool(call_with(when, op, args))
        except (AttributeError, IndexError):
            return False

    return test


def apply(remedy: Callable[..., Any], op: OperatorHandle, args: Args) -> Any:
    """Apply a remedy to a call. Returns the call's result, or NotImplemented if the remedy does not fit.

    A remedy that takes `op` sees an in-place or `out=` call in its functional form, if there is one.
    """
    functional = _functional(op.overload) if op.targets and "op" in parameters(remedy)[0] else None
    if functional is None:
        return call_with(remedy, op, args)
    functional = functional.with_trigger(lambda changed: op.faulty({**args, **changed}))
    functional.stands_in = True
    result = call_with(remedy, functional, {name: args[name] for name in functional.names})
    if result is NotImplemented:
        return result
    targets = tensors_in([args[name] for name in op.targets])
    for target, value in zip(targets, tensors_in(result)):
        if target.shape != value.shape:
            if op.name.endswith("_"):
                raise RuntimeError("an in-place call cannot change its target's shape")
            target.resize_(value.shape)
        target.copy_(value)
    returns = len(op.overload._schema.returns)
    return None if not returns else targets[0] if returns == 1 else tuple(targets)
