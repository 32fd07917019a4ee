"""A hook in PyTorch's dispatcher, above autograd, that a thread can enter and leave at any moment.

A dispatch mode would not do. Under one, PyTorch takes other routes through some operators and their
gradients, which changes the last bits of results; `torch.compile` stops compiling; and a mode can be
left only in the order in which it was entered. A dispatch key is just a bit of the thread's state.
"""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch

_C: Any = torch._C
_KEY_NAME = "TESTING_ONLY_GenericMode"  # PyTorch reserves it for modes of this kind, and uses it for none
_KEY = _C._dispatch_key_parse(_KEY_NAME)
_BELOW = _C._dispatch_keyset_full_after(_KEY)
_exclude, _excluded = _C._dispatch_tls_set_dispatch_key_excluded, _C._dispatch_tls_local_exclude_set
_AUTOCAST = [key for name, key in _C.DispatchKey.__members__.items() if name.startswith("Autocast")]
_AUTOCAST_BITS = sum({_C.DispatchKeySet(key).raw_repr() for key in _AUTOCAST})
_NUMBERS = (bool, int, float, complex)

# These compute nothing. If one needs a copy, that is a call of its own, and is seen.
_PLUMBING = re.compile(
    r"_?(new_)?empty|_unsafe_view$|unsafe_(split|chunk)|resize|_resize|set_|_?(is_)?pin|type_as$|_nested|_assert"
    r"|(feature_)?(alpha_)?dropout_?$|_?efficientzero|broadcast_tensors$|atleast_|meshgrid$|_(make|unpack)_dual"
)
# PyTorch's own namespaces, but for those of kernels, such as `quantized`.
_BUILT_IN = re.compile(
    r"(aten|\w*prims?|profiler|inductor\w*|_?c10d\w*|_dtensor|symm_mem|fsdp|streams|export)::"
)
_OPAQUE = re.compile(r"Storage|Stream|Dimname|__torch__")


class TappedOperator:
    """One overload of an operator."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self.namespace, self.name = schema.name.split("::")
        self.variant, self.label = schema.overload_name, f"{self.namespace}.{self.name}"

    @cached_property
    def overload(self) -> Any:
        return getattr(getattr(getattr(torch.ops, self.namespace), self.name), self.variant or "default")

    @cached_property
    def names(self) -> list[str]:
        return [argument.name for argument in self.schema.arguments]

    @cached_property
    def writes(self) -> list[str]:
        """The arguments that it changes. Normalisations update their statistics without declaring it."""
        return [
            argument.name
            for argument in self.schema.arguments
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
        ]

    @cached_property
    def random(self) -> bool:
        """Whether it draws random numbers whatever its arguments are."""
        seeded = torch.Tag.nondeterministic_seeded in self.overload.tags
        return seeded and {"dropout", "dropout_p", "training"}.isdisjoint(self.names)

    @property
    def compared(self) -> slice:
        """Of its results. All but the first of a GPU's attention kernel are that kernel's own state."""
        return slice(
            1 if self.label.startswith("aten._scaled") and self.name.endswith("_attention") else None
        )

    @cached_property
    def _operands(self) -> list[int]:
        return [place for place, each in enumerate(self.schema.arguments) if str(each.type) == "Tensor"]

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            return self.overload._op(*args, **kwargs)
        except RuntimeError:
            if not self.has_numbers(args) or _C._should_allow_numbers_as_tensors(self.name):
                raise
        # C++ passed a number as a tensor, and Python may not. The call was refused before it began.
        wrapped = [_as_tensor(arg) if place in self._operands else arg for place, arg in enumerate(args)]
        return self.overload._op(*wrapped, **kwargs)

    def has_numbers(self, args: Sequence[Any]) -> bool:
        return any(place < len(args) and type(args[place]) in _NUMBERS for place in self._operands)


def _as_tensor(value: Any) -> Any:
    widest = {float: torch.float64, complex: torch.complex128}.get(type(value))
    return torch.tensor(value, dtype=widest, device="cpu") if type(value) in _NUMBERS else value


Handler = Callable[[TappedOperator, Sequence[Any], Mapping[str, Any]], Any]
handler: Handler | None = None  # it runs the call and returns its result; calls that it makes are not seen


def enter() -> None:
    """Have this thread's calls, and those of its backward passes, go to `handler`."""
    _register()
    _C._dispatch_tls_set_dispatch_key_included(_KEY, True)


def leave() -> None:
    """Undo `enter` for this thread."""
    _C._dispatch_tls_set_dispatch_key_included(_KEY, False)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """For our own calls, which neither `handler` nor the program's modes and autograd should meet."""
    ours = _C._SetExcludeDispatchKeyGuard(_KEY, True)
    with ours, _C.DisableTorchFunction(), _C._DisableTorchDispatch(), torch.no_grad():
        yield


def is_inside_call() -> bool:
    """Whether `handler` is at work on this thread, on a call that it takes as a whole."""
    return bool(_excluded().has(_KEY))


def is_custom(name: str) -> bool:
    """Whether an operator, such as "mylib::scale", has kernels that are not ATen's."""
    return not _BUILT_IN.match(name)


def register_custom(packet: Any, unseen: Callable[[str], None] | None) -> Any:
    """Have a custom operator's calls go to `handler`, until the library that it returns is destroyed.

    With `unseen`, that is told of each call instead, and `handler` gets the calls that the operator makes.
    """
    library: Any = torch.library.Library(packet._qualified_op_name.partition("::")[0], "IMPL")
    for schema in packet._schemas.values():
        op = TappedOperator(schema)
        if not _OPAQUE.search(str(schema)) and (
            schema.is_mutable or "Tensor" in str(schema).rpartition("->")[2]
        ):
            name = f"{schema.name}.{op.variant}".rstrip(".")
            library.m.impl(name, _KEY_NAME, _counter(op, unseen) if unseen else _kernel(op, name), True)
    return library


def _counter(op: TappedOperator, unseen: Callable[[str], None]) -> Callable[..., Any]:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            unseen(op.label)
        return op.overload.redispatch(keys & _BELOW, *args, **kwargs)

    hide_from_dynamo(kernel)
    return kernel


def is_autocasting() -> bool:
    """False inside an operator that autocast has dealt with."""
    return bool(~_excluded().raw_repr() & _AUTOCAST_BITS)


def is_tracing() -> bool:
    """Whether calls are being recorded or transformed, so that what they return is not their result."""
    cuda = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    traced = _C._get_tracing_state() or _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE)
    return bool(cuda or traced or _C._are_functorch_transforms_active() or is_compiling())


def is_differentiating() -> bool:
    """Whether one of `torch.func`'s gradient transforms is at work."""
    return any(layer.key().name in ("Grad", "Jvp") for layer in _C._functorch.get_interpreter_stack() or ())


def spare_arithmetic() -> Any:
    """Stop seeing the operators that take numbers as tensors. It lasts until the library is destroyed.

    A gradient transform saves the 2 of `x * 2` in a wrapper that PyTorch cannot pass to Python.
    """
    library: Any = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for name in _C._dispatch_get_registrations_for_dispatch_key(_KEY_NAME):
            space, _, own = name.partition("::")
            if space == "aten" and _C._should_allow_numbers_as_tensors(own.partition(".")[0]):
                library.m.impl(name, _KEY_NAME, torch.library.fallthrough_kernel, False)
    return library


def is_compiling() -> bool:
    """Whether `torch.compile` is at work on this thread."""
    guards = sys.modules.get("torch._guards")
    return bool(guards and guards.CompileContext.try_get())


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep Dynamo from tracing a function. `guard._dynamo` has a copy, as neither may import the other."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


@cache
def _register() -> list[Any]:
    """Register the hook. The libraries must stay alive, and cost nothing to a thread that has not entered."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.m.fallback(_KEY_NAME, torch.library.fallthrough_kernel, False)  # type: ignore[union-attr]
    for name in _C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            schema = _C._get_schema(*name.partition(".")[::2])
            if _computes(schema):
                aten.m.impl(name, _KEY_NAME, _kernel(TappedOperator(schema), name), True)  # type: ignore[union-attr]
    return [others, aten]


def _computes(schema: Any) -> bool:
    name, text = schema.name.partition("::")[2], str(schema)
    if _PLUMBING.match(name) or _OPAQUE.search(text):
        return False
    if schema.is_mutable:
        return (
            torch.Tag.inplace_view not in TappedOperator(schema).overload.tags if name.endswith("_") else True
        )
    return "Tensor" in text.rpartition("->")[2] and not any(each.alias_info for each in schema.returns)


def _kernel(op: TappedOperator, name: str) -> Callable[..., Any]:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _C.DisableTorchFunction():
            if is_autocasting() and _casts(name, keys) and not op.has_numbers(args):
                return op.overload.redispatch(keys & _BELOW, *args, **kwargs)  # its calls come back, cast
            _exclude(_KEY, True)
            try:
                if (current := handler) is None:
                    leave()
                    return op.run(args, kwargs)
                return current(op, args, kwargs)
            finally:
                _exclude(_KEY, False)

    hide_from_dynamo(kernel)
    return kernel


def _casts(name: str, keys: Any) -> bool:
    """Whether autocast may act on a call, or on the calls that it is made of.

    A normalisation is taken whole all the same: its parts are the device's own, and have no reference.
    """
    has = partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    if any(keys.has(key) and has(key) for key in _AUTOCAST):
        return True
    composite = name.startswith("aten::") and has("CompositeImplicitAutograd")
    return composite and not name.endswith(("batch_norm", "layer_norm", "group_norm"))
