"""The cases that an adapter is given. They are plain dicts, so a plug-in need not import these types.

Python 3.9 has no `NotRequired`, so the keys that are always present stand in a base class.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np


class _AnyCase(TypedDict):
    """The keys that a case of either dialect has."""

    poison: int  # the byte that free memory holds
    sizes: Sequence[int]  # of the expected results, in bytes
    want_kernel: bool  # whether `Adapter.kernel` will be called


class _OneOfSeveral(_AnyCase, total=False):
    """The keys of a case that is one of several calls of a loaded model."""

    keep: bool  # whether another call may follow
    reuse: bool  # whether it is for the model that was kept, if that is the one that it names
    overwrites: bool  # whether the model's own code changes results that it gave before


class _OnnxRequired(_OneOfSeveral):
    model: bytes | str  # a serialised model, or the path of the user's own file
    inputs: Sequence[tuple[str, np.ndarray]]
    outputs: Sequence[str]


class OnnxCase(_OnnxRequired, total=False):
    """A case for an ONNX runtime."""

    half_quantised: bool  # whether a product with a constant weight has just one operand dequantised
    # Only MIGraphX is sent these, in place of "model": a saved program's path, or the calls that build one.
    mxr: str
    instructions: Sequence[Mapping[str, Any]]


class _InputRequired(TypedDict):
    name: str
    values: np.ndarray


class AtenInput(_InputRequired, total=False):
    """One tensor of an ATen case."""

    strides: Sequence[int]  # absent, like "offset", if the tensor is contiguous
    offset: int
    block: int  # inputs with the same number lie in the same memory
    constant: bool
    requires_grad: bool
    dynamic: Sequence[int]  # the axes whose extents may change from call to call
    written: bool  # whether the program may change it


class GiantResult(TypedDict):
    """What one result of a giant case must hold."""

    axis: int  # along which it repeats
    low: np.ndarray  # the bounds of its values, on one tile
    high: np.ndarray
    bytes: int  # of the whole result


class Giant(TypedDict):
    """How the inputs of a case are repeated to make a giant case."""

    extent: int
    period: int  # the extent of one tile
    axes: Sequence[int | None]  # for each input, the axis that repeats
    results: Sequence[GiantResult]


class KernelCall(TypedDict):
    """The user's kernel that a case's source calls as `kernel`."""

    file: str
    source: str  # KernelBench's problem, or ""
    options: Mapping[str, str]  # see `kernel_harness`
    results: int  # how many tensors its reference returns
    outputs: Sequence[str]  # the names of what the case's model returns
    matrix: Mapping[str, str]  # further entries for `StatedPrecision.matrix`


class KernelFacts(TypedDict):
    """The answer to a case that has a "kernel" and no inputs."""

    device: str  # of its example
    accepts: bool  # whether it has an `accepts`
    shares_weights: bool  # whether it is a module that can be given its reference's weights
    configs: Sequence[str]  # of the Triton autotuner that has the most, in the calls so far
    interpreted: bool  # whether Triton's interpreter has run a part of it


class _AtenRequired(_OneOfSeveral):
    inputs: Sequence[AtenInput]  # one for each parameter of the model
    results: Sequence[int]  # places in a list of what the model returns, followed by the inputs
    backward: bool  # whether it computes gradients
    ops: Sequence[str]


class AtenCase(_AtenRequired, total=False):
    """A case for PyTorch, or for a runtime that starts from PyTorch. It has either "source" or "file"."""

    source: str  # the text of `def model(...)`; without gradients, each node is one statement
    silent: Sequence[int]  # the nodes that have no statement
    numbers: Sequence[float]  # the Python numbers among a file's arguments; for a source, its last arguments
    giant: Giant
    kernel: KernelCall
    file: str  # the user's own model: see `user_model`
    state: dict[str, Any]  # its weights by name, each an array or a checksum
    keywords: Sequence[str] | None  # that name its last inputs; None to call it as its own file does
    form: int  # which of the file's own calls has the structure of its arguments: 0 is `inputs`
    watched: Mapping[str, str]  # the names in "state" of the tensors that it reads, by their Program's names
    changed: Sequence[str]  # the names in "state" whose tensors after the call follow what it returns
    differentiate: bool  # whether the gradients of what it returns come before those
    # Only a backend that lowers to a delegate is sent these.
    whole: bool  # the host may run the nodes that the delegate leaves
    fallback: bool  # the host may run them even if that is every node
    survey: bool  # run nothing, and only say which nodes the delegate leaves
