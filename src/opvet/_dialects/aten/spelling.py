"""A node as a person would write it: `F.conv1d(x, w)`, `x.to(torch.int8)`, `a + b`.

Each spelling is tried on tensors without data, and kept only if the dispatcher gets from it exactly the
call that `torch.ops` would give it, and no other. No kernel runs.
"""

from __future__ import annotations

import contextlib
import keyword
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ... import _custom
from ..._errors import InvalidProgram, NoReference
from ..._program import GRADIENT, Node, Program, Ref, Symbol, Tensor
from . import registry
from .call_sites import METHOD, SIGNS
from .mode import Mode
from .schema import REQUIRES_GRAD, AtenSignature, signature
from .source import Spelling, call_source, literal
from .tracing import trace

_SUBMODULES = ("linalg", "special", "fft")
_PUBLIC_NAMES = {"_to_copy": "to"}  # these reach the node's operator through one that has no kernel
_SAYS_NOTHING = (("pin_memory", False), ("layout", torch.strided))


def speller(program: Program) -> Spelling:
    """The `spell` argument of `function_source` for a repro. The text then needs the global `F` too."""
    return checked_speller(program, spellings)


def checked_speller(program: Program, ways: Callable[[Node, Mapping[str, str]], Iterator[str]]) -> Spelling:
    """Spells a node in the first of its `ways` that is right, or else through `torch.ops`."""
    try:
        operands = dict(zip(program.nodes, trace(program).operands, strict=True))
    except (InvalidProgram, NoReference):
        operands = {}

    def spell(node: Node, names: Mapping[str, str]) -> str:
        exact = call_source(node, names)
        known = {**program.inputs, **operands.get(node, {})}
        if node.op in (GRADIENT, REQUIRES_GRAD, *_custom.KERNELS) or not known.keys() >= set(node.reads):
            return exact
        declared = signature(node)
        if registry.operator(node).source or not (declared.returns or declared.writes):
            return exact
        if any("Tensor" not in kind for kind in declared.returns):
            return exact
        tensors = {names[name]: known[name] for name in node.reads}
        composite = node.op.partition(".")[2] not in _PUBLIC_NAMES
        wanted = _dispatched(exact, tensors, composite)
        alike = (text for text in ways(node, names) if _dispatched(text, tensors, composite) == wanted)
        return exact if wanted is None else next(alike, exact)

    return spell


def spellings(node: Node, names: Mapping[str, str], only: str = "") -> Iterator[str]:
    """Ways to write the call, the most natural first. Not all of them are right.

    `only` is the full name of the one function or method that they may use.
    """
    declared = signature(node)
    name = node.op.partition(".")[2]
    name = _PUBLIC_NAMES.get(name, name)
    args = dict(node.args)
    if "device" in declared.names and not node.reads and args.get("device") is None:
        args["device"] = Symbol("device", "device")
    given = {key: literal(args[key], names) for key in declared.names if key in args}
    defaults = {key: literal(value, names) for key, value in declared.defaults.items()}
    needed = {key: text for key, text in given.items() if text != defaults.get(key)}
    operands = list(needed.values())
    if name in SIGNS and node.reads and only in ("", f"{METHOD}.{SIGNS[name][1]}") and len(operands) <= 2:
        sign = SIGNS[name][0]
        yield f" {sign} ".join(operands) if len(operands) == 2 else f"{sign}{operands[0]}"
    family, _, member = name.partition("_")
    functions = [f"torch.{family}.{member}"] if family in _SUBMODULES else []
    functions += (
        [f"F.{name}"] if hasattr(torch.nn.functional, name) and not hasattr(torch.Tensor, name) else []
    )
    functions.append(f"torch.{name}")
    is_method = isinstance(args.get("self"), Ref) and declared.names[0] == "self"
    if only:
        functions = [] if only.startswith(METHOD) else [only]
        is_method &= only == f"{METHOD}.{name}"
    for parts in _argument_lists(node, declared, needed, defaults | given):
        calls = [f"{function}({', '.join(parts)})" for function in functions]
        methods = [f"{parts[0]}.{name}({', '.join(parts[1:])})"] if is_method and parts else []
        yield from (methods + calls if name.endswith("_") or declared.views else calls + methods)


def _argument_lists(
    node: Node, declared: AtenSignature, needed: Mapping[str, str], every: Mapping[str, str]
) -> Iterator[list[str]]:
    """Operands by position and settings by name; then with more and more of the settings by position."""
    order = declared.positional
    settings = (
        place
        for place, key in enumerate(order)
        if key not in needed or (key in declared.defaults and not isinstance(node.args[key], Ref))
    )
    last_needed = max((place + 1 for place, key in enumerate(order) if key in needed), default=0)
    first = next(settings, len(order))
    if "out_dtype" in order:  # it has no default in its overload, but users name it
        first = min(first, order.index("out_dtype"))
    for count in range(first, last_needed + 1):
        named = {key: text for key, text in needed.items() if key not in order[:count]}
        if every.keys() >= set(order[:count]) and not any(map(keyword.iskeyword, named)):
            leading = [every[key] for key in order[:count]]
            if list(named) == ["dtype"] and node.op.endswith("_to_copy"):
                yield [*leading, named["dtype"]]
            yield [*leading, *(f"{key}={text}" for key, text in named.items())]


def _dispatched(text: str, tensors: Mapping[str, Tensor], composite: bool) -> str | None:
    """The one call that this expression makes and returns the results of. None if it does anything else.

    With `composite`, operators that only call others are seen as they are called, not taken apart.
    """
    with torch.inference_mode(composite), warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        variables = {
            variable: torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device="meta")
            for variable, tensor in tensors.items()
        }
        scope = {"torch": torch, "F": torch.nn.functional, "device": "meta", **variables}
        with _Listener({tensor._cdata: name for name, tensor in variables.items()}) as listener:
            result = eval(text, scope)  # our own text, of checked names and literals
        [(call, returned)] = listener.calls
        if returned is None or _addresses(result) == _addresses(returned):
            return call
    return None


def _addresses(results: Any) -> list[int]:
    if isinstance(results, torch.Tensor):
        return [results._cdata]
    return [address for result in results for address in _addresses(result)]


class _Listener(Mode):
    """Records each call, and answers it with dummy tensors."""

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self._names = names
        self.calls: list[tuple[str, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.detach.default and self.calls:
            return args[0]  # a factory's Python binding detaches what a mode gives it
        arguments = func._schema.arguments
        values = dict(zip((argument.name for argument in arguments), args, strict=False)) | (kwargs or {})
        targets = [values[item.name] for item in arguments if item.alias_info and item.alias_info.is_write]
        results = [self._stand_in(declared, targets) for declared in func._schema.returns]
        returned = results[0] if len(results) == 1 else tuple(results) or None
        shown = {
            key: self._shown(value)
            for key, value in sorted(values.items())
            if value is not None and (key, self._shown(value)) not in _SAYS_NOTHING
        }
        self.calls.append((f"{func}{shown}", returned))
        return returned

    def _shown(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Ref(self._names[value._cdata])
        return [self._shown(item) for item in value] if isinstance(value, list | tuple) else value

    @staticmethod
    def _stand_in(declared: Any, targets: list[Any]) -> Any:
        if declared.alias_info and declared.alias_info.is_write:
            return targets.pop(0)
        blank = torch.empty(2, 3, device="meta")
        return [blank] if str(declared.type).startswith("List") else blank
