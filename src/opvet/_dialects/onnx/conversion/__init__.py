"""A model converted to a narrower type, as MIGraphX's `quantize_*` calls do it.

Inputs and outputs keep their types, and what follows from constants alone is computed as before.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ...._errors import InvalidProgram
from ...._program import Program, Tensor
from ...contract import Model
from .. import schema
from .converter import Accepts, upgraded
from .floats import narrowed
from .integers import quantised

_BFLOAT_OPSET = 22  # the first in which convolutions and pools take bfloat16


def converted(model: Model, conversions: tuple[str, ...], accepts: Accepts) -> Model:
    """Apply each of "int8", "fp16" and "bf16" that `conversions` holds. Raises InvalidProgram."""
    program, notes = model.program, list(model.notes)
    if "int8" in conversions:
        program = quantised(program, accepts, notes)
    if "fp16" in conversions:
        program = narrowed(program, "float16", accepts, notes)
    if "bf16" in conversions:
        probe = (schema.call("Identity", _BFLOAT_OPSET, "x"),)
        if accepts(Program("onnx", {"x": Tensor((2,), "float32")}, probe, ("y",), {"": _BFLOAT_OPSET})):
            with suppress(InvalidProgram):
                program = upgraded(program, _BFLOAT_OPSET)
        program = narrowed(program, "bfloat16", accepts, notes)
    return replace(model, program=program, original=None, notes=tuple(notes))
