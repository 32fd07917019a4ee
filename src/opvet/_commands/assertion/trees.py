"""Arguments and results as trees of containers, whose leaves are paired by their paths."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import SUPPORTED_NODES

from ..._report.text import counted


@dataclass(frozen=True)
class Field:
    """A step of a path that is an attribute. Any other step is an index or a key."""

    name: str


Path = tuple[Hashable, ...]


@dataclass(frozen=True, eq=False)
class Tree:
    """A value, and what it held when the tree was made. A leaf has no `kind`."""

    value: Any
    kind: str = ""  # "sequence", "dict" or "object"
    children: Mapping[Hashable, Tree] = dataclasses.field(default_factory=dict)

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        if not self.kind:
            yield path, self.value
        for step, child in self.children.items():
            yield from child.leaves((*path, step))

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for _, leaf in self.leaves() if isinstance(leaf, torch.Tensor)]


class Unlike(Exception):
    """Two trees differ in their structure."""

    def __init__(self, path: Path, how: str) -> None:
        self.path, self.how = path, how


def tree_of(value: Any, holders: bool = False, above: Sequence[int] = ()) -> Tree:
    """The tree of a value. With `holders`, any object that has tensors as attributes is a container."""
    kind, items = _opened(value, holders)
    inside = (*above, id(value))
    children = {
        step: tree_of(item, holders, inside) for step, item in items.items() if id(item) not in inside
    }
    return Tree(value, kind, children)


def _opened(value: Any, holders: bool) -> tuple[str, Mapping[Any, Any]]:
    if isinstance(value, torch.Tensor | np.ndarray | type | ModuleType):
        return "", {}
    if isinstance(value, tuple | list):
        return "sequence", dict(enumerate(value))
    if isinstance(value, dict if holders else Mapping):
        return "dict", value
    if dataclasses.is_dataclass(value):
        attributes = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace):
        attributes = vars(value)
    elif type(value) in SUPPORTED_NODES:
        return "sequence", dict(enumerate(SUPPORTED_NODES[type(value)].flatten_fn(value)[0]))
    elif holders and isinstance(value, torch.nn.Module):
        attributes = dict([*value.named_parameters(), *value.named_buffers()])
    elif holders and any(tree_of(each).tensors() for each in getattr(value, "__dict__", {}).values()):
        attributes = vars(value)
    else:
        return "", {}
    return "object", {Field(name): item for name, item in attributes.items()}


def _field_names(value: Any) -> tuple[str, ...]:
    """The fields of a named tuple, such as those that PyTorch's operators return."""
    names = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
    return tuple(names) if isinstance(value, tuple) else ()


def paired(wanted: Tree, got: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of `got`, each with the path of its counterpart in `wanted`. Raises Unlike."""
    if wanted.kind != got.kind:
        raise Unlike(path, f"is {described(got.value)}, where it should be {described(wanted.value)}")
    if not wanted.kind:
        yield path, got.value
        return
    children = got.children
    if (names := _field_names(wanted.value)) and (own := _field_names(got.value)):
        _require_same_keys(path, list(map(Field, names)), list(map(Field, own)))
        children = {place: children[own.index(name)] for place, name in enumerate(names)}
    elif wanted.kind != "sequence":
        _require_same_keys(path, list(wanted.children), list(children))
    elif len(children) != len(wanted.children):
        raise Unlike(
            path, f"has {counted(len(children), 'item')}, where it should have {len(wanted.children)}"
        )
    for step, child in wanted.children.items():
        yield from paired(child, children[step], (*path, step))


def _require_same_keys(path: Path, wanted: Sequence[Hashable], got: Sequence[Hashable]) -> None:
    def named(keys: Sequence[Hashable], others: Sequence[Hashable]) -> str:
        return ", ".join(
            repr(key.name if isinstance(key, Field) else key) for key in keys if key not in others
        )

    missing, extra = named(wanted, got), named(got, wanted)
    flaws = [f"lacks {missing}"] * bool(missing) + [f"should not have {extra}"] * bool(extra)
    if flaws:
        raise Unlike(path, ", and ".join(flaws))


def described(value: Any) -> str:
    """The type of a value in words, such as "a tensor"."""
    kind = "array" if isinstance(value, np.ndarray) else type(value).__name__
    kind = "tensor" if isinstance(value, torch.Tensor) else kind
    return "None" if value is None else f"{'an' if kind[0].lower() in 'aeiou' else 'a'} {kind}"


def as_subscripts(path: Path) -> str:
    """A path as Python writes it, such as `[0].weight`."""
    return "".join(f".{step.name}" if isinstance(step, Field) else f"[{step!r}]" for step in path)
