"""What each MIGraphX operator computes, as its `ref` target has it, in ONNX nodes."""

from ..builder import RULES
from . import layers, movement, pointwise  # noqa: F401

__all__ = ["RULES"]
