"""Operators that read or write storage by address, so that an operand's layout is part of their meaning."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...._errors import NoReference
from ...._program.operators import Tag
from ...contract import Trait
from ..preconditions import require
from ..registry import Args, declare
from ..schema import AtenSignature


def _storage_size(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _window(args: Args) -> tuple[Sequence[int], Sequence[int], int]:
    """The shape, strides and offset that the call names."""
    offset = args.get("storage_offset")
    return args["size"], args["stride"], args["self"].storage_offset() if offset is None else offset


def _stays_within_storage(args: Args) -> None:
    shape, strides, offset = _window(args)
    last = offset + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    require(min((0, offset, *shape, *strides)) == 0, "an extent, a stride or an offset is negative")
    require(last < _storage_size(args["self"]) or 0 in shape, "the view reaches beyond its storage")


def _reads_known_elements(args: Args) -> None:
    """A Program holds the elements of its tensors, and not those in their gaps or beside them."""
    _stays_within_storage(args)
    source = args["self"]
    owner = source._base if source._base is not None and source._base.dtype == source.dtype else source
    known = torch.zeros(_storage_size(source), dtype=torch.bool)
    known.as_strided(owner.shape, owner.stride(), owner.storage_offset()).fill_(True)
    if not known.as_strided(*_window(args)).all():
        raise NoReference("it reads storage that belongs to none of its tensors")


def _writes_each_element_once(args: Args) -> None:
    _stays_within_storage(args)
    source = args["self"]
    addresses = torch.arange(_storage_size(source))
    for window in (_window(args), (source.shape, source.stride(), source.storage_offset())):
        places = addresses.as_strided(*window)
        if places.unique().numel() < places.numel():
            raise NoReference("it writes through a view that overlaps itself, which PyTorch leaves open")


def _scatter(declared: AtenSignature, args: Args) -> torch.Tensor:
    """PyTorch's own formula wrongly gives `self` a gradient for the elements that were overwritten."""
    source = args["self"]
    if not source.requires_grad:
        return torch.as_strided_scatter(source, args["src"], *_window(args))
    own = source.shape, source.stride(), source.storage_offset()
    storage = torch.zeros(_storage_size(source), dtype=source.dtype)
    storage.as_strided(*own).copy_(source)
    storage.as_strided(*_window(args)).copy_(args["src"])
    return storage.as_strided(*own)


_BY_ADDRESS = Tag.RIGID | Tag.ADDRESSES_STORAGE
declare("resize resize_as* set", tags=_BY_ADDRESS)
declare("as_strided as_strided_copy", tags=_BY_ADDRESS, in_layout=True, check=_reads_known_elements)
declare("_reshape_alias _reshape_alias_copy", tags=_BY_ADDRESS, in_layout=True, check=_reads_known_elements)
declare(
    "as_strided_scatter",
    Trait.EXACT,
    _BY_ADDRESS,
    in_layout=True,
    check=_writes_each_element_once,
    meaning=_scatter,
)
