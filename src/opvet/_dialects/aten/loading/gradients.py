"""Adds the backward pass to a recorded model."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...._errors import UsageError, first_line
from ...._program import GRADIENT
from ...contract import Model
from ...loading import LeftOut, Recorded
from . import arguments
from .caller import with_caller
from .opening import OpenedModel
from .recording import record_model


def with_gradients(forward: Recorded, asked: bool) -> Model:
    """The model followed by its backward pass, if that is `asked` for or an input requires a gradient.

    A model that runs backward by itself is left as it is. Raises UsageError.
    """
    opened = forward.opened
    own = GRADIENT in (*forward.program.ops, *(each.op for each in forward.left_out))
    if own or not (asked or any(tensor.requires_grad for tensor in opened.call.tensors())):
        return forward
    opened = _differentiated(forward, asked)
    try:
        both = record_model(opened)
        reason = next((each.reason for each in both.left_out if each.op == GRADIENT), "")
    except UsageError as error:
        reason = f"its backward pass does not run on the CPU ({first_line(error.__cause__ or error)})"
    if reason:
        return replace(forward, left_out=(*forward.left_out, LeftOut(GRADIENT, reason)))
    if GRADIENT in both.program.ops:
        note = "The backward pass was checked too, to every input and parameter that requires a gradient."
        later = [_differentiated(call, asked) for call in forward.later]
        return with_caller(replace(both, notes=(*both.notes, note)), later)
    if asked:
        raise UsageError(f"No result of {opened.label} has a gradient. Leave --gradients out.")
    return forward


def _differentiated(forward: Model, asked: bool) -> OpenedModel:
    opened: OpenedModel = forward.opened
    if asked and isinstance(forward, Recorded):
        # Autograd lets no input that is written to have a gradient.
        leaves: dict[int, torch.Tensor] = {
            id(tensor): tensor.detach().requires_grad_()
            for name, tensor in arguments.named_tensors(opened.model, opened.call)
            if (tensor.is_floating_point() or tensor.is_complex()) and name not in forward.changed
        }
        opened = replace(opened, call=opened.call.changed(lambda tensor: leaves.get(id(tensor), tensor)))
    return replace(opened, differentiated=True)
