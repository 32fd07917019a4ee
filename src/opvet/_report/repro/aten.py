"""A PyTorch finding's part of its repro: a function, its inputs as they lay in memory, and the call."""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections.abc import Callable

import numpy as np

from ..._diagnose.finding import Finding
from ..._dialects.aten.interpreter import differentiated
from ..._dialects.aten.source import function_source, variables
from ..._dialects.aten.spelling import speller
from ..._judge import Symptom
from ..._program import Program, Tensor, dtypes
from ..listing import role_names
from ..target import Target
from . import comparison
from .script import Steps, could_pass_by_luck
from .symptoms import expectation_of, reading
from .values import Attachments, factory_of, nested, numpy_source, uniform

_BAND = 64  # elements after a tensor that a stray write may hit
_USUAL_NAMES = {"self": "x", "input": "x", "tensors": "x", "inputs": "x", "weight": "w"}
_SCRIPT_NAMES = """actual attempt buffer ctypes data device error expected faulthandler importlib inside junk
    model np os outputs platform spec specified status subprocess sys tolerance torch wrong
    chunk_rows repeated window config ct exir execute lowered options partitioners vk"""
_RESERVED = frozenset([*_SCRIPT_NAMES.split(), *keyword.kwlist, *dir(builtins)])
_FROM_NUMPY_ONLY = ("uint16", "uint32", "uint64")


def steps(finding: Finding, target: Target, attachments: Attachments) -> Steps:
    outcome, wrapper = finding.outcome, target.script["run"]
    definitions, setup = _of_the_backend(finding.program, target), []
    for number, earlier in enumerate(finding.program.earlier, 1):
        before = _Function(earlier, f"earlier_{number}", wrapper)
        definitions.append(before.definition)
        setup += [*before.inputs(attachments), f"{before.call()}  # the fault needs this call first"]
    model = _Function(finding.program, "model", wrapper)
    definitions.append(model.definition)
    watched = outcome.subject if outcome.symptom is Symptom.STRAY_WRITE else None
    setup += model.inputs(attachments, watched)
    call = [f"outputs = {model.call()}"]
    if target.name.partition(":")[2] != "cpu" and "definitions" not in target.script:
        if could_pass_by_luck(finding):
            setup += _poisoning(finding)
        if outcome.symptom in (Symptom.THREW, Symptom.HUNG):
            call.append("outputs = [output.cpu() for output in outputs]  # waits for the device")
    if watched is None:
        actual, compared = reading(finding, model, attachments)
    else:
        actual, compared = _beside(finding.program.inputs[watched], attachments)
    text = "\n\n".join(definitions)
    imports = ["import torch.nn.functional as F"] if re.search(r"\bF\.", text) else []
    return Steps([text], setup, call, actual, compared, imports)


def _of_the_backend(program: Program, target: Target) -> list[str]:
    """The adapter's own definitions, and its line for each option that only the case sets."""
    script = target.script
    own = [script.get(f"{key}={text}") for key, text in program.options.items() if key not in target.options]
    return [f"{text}\n" for text in ("\n".join(filter(None, own)), script.get("definitions")) if text]


def tidy_names(program: Program) -> Callable[[str], str]:
    """The names that a person would choose, and that the rest of the script does not use."""
    return role_names(program, lambda role: _USUAL_NAMES.get(role, role.lower()), _RESERVED)


class _Function:
    """One Program as a function and its inputs."""

    def __init__(self, program: Program, name: str, wrapper: str = "model") -> None:
        self._tidy = tidy_names(program)
        self._program = program.renamed(self._tidy)
        self._variables = variables(self._program)
        self._name, self._wrapper = name, wrapper
        source = function_source(self._program, spell=speller(self._program))
        self.definition = source.replace("def model(", f"def {name}(", 1).rstrip()

    def inputs(self, attachments: Attachments, watched: str | None = None) -> list[str]:
        """`watched` names an input to lay inside a `buffer`, whose other elements must stay as they are."""
        lines = []
        gradients = differentiated(self._program)
        for name, tensor in self._program.inputs.items():
            variable = self._variables[name]
            if watched is not None and name == self._tidy(watched):
                lines += _buffer_round(variable, tensor, attachments)
                source = f"buffer{_as_strided(tensor)}"
            else:
                source = laid_out(variable, tensor, attachments)
            remark = (
                f"  # {', '.join(tensor.layout.kinds)}"
                if "as_strided" in source and tensor.layout.kinds
                else ""
            )
            lines.append(f"{variable} = {source}{'.requires_grad_()' if name in gradients else ''}{remark}")
            marked = () if "DYNAMIC" in self._wrapper else tensor.dynamic
            lines += [f"torch._dynamo.maybe_mark_dynamic({variable}, {axis})" for axis in marked]
        return lines

    def call(self) -> str:
        arguments = ", ".join(self._variables[name] for name in self._program.inputs)
        inputs = list(enumerate(self._program.inputs.values()))
        words = {
            "model": self._name,
            "CONSTANTS": str([place for place, tensor in inputs if tensor.constant]),
            "DYNAMIC": str({place: tensor.dynamic for place, tensor in inputs if tensor.dynamic}),
        }
        return (
            re.sub(rf"\b({'|'.join(words)})\b", lambda word: words[word[0]], self._wrapper) + f"({arguments})"
        )

    def result(self, name: str) -> str:
        name, outputs = self._tidy(name), self._program.outputs
        return f"outputs[{outputs.index(name)}]" if name in outputs else self._variables[name]

    def array(self, name: str, dtype: str) -> str:
        return _as_array(self.result(name), dtype)

    def dtype(self, name: str) -> str:
        return f"torch.{name}"


def _as_array(tensor: str, dtype: str) -> str:
    return (
        f"{tensor}{'' if comparison.readable_dtype(dtype) == dtype else '.cpu().float()'}.numpy(force=True)"
    )


def _dense(name: str, values: np.ndarray, attachments: Attachments) -> str:
    """A contiguous tensor on the device."""
    dtype = dtypes.name_of(values.dtype)
    keywords = "device=device" if dtype == "float32" else f"dtype=torch.{dtype}, device=device"
    if dtype in _FROM_NUMPY_ONLY:
        return f"torch.from_numpy({numpy_source(name, values, attachments)}).to(device)"
    if (fill := uniform(values)) is not None:
        factory = factory_of(fill)
        return f"torch.{factory}({values.shape}, {f'{fill}, ' if factory == 'full' else ''}{keywords})"
    if inline := nested(values):
        return f"torch.tensor({inline}, {keywords})"
    values = np.asarray(values, order="C")
    if comparison.readable_dtype(dtype) == dtype:
        return f"torch.from_numpy({attachments.array(name, values)}).to(device)"
    bits = attachments.array(name, values.view(f"i{values.itemsize}"))
    return f"torch.from_numpy({bits}).view(torch.{dtype}).to(device)"


def laid_out(name: str, tensor: Tensor, attachments: Attachments) -> str:
    """Views are made on the device, since a copy to it may tidy them."""
    layout, shape, values = tensor.layout, tensor.shape, tensor.values
    if layout.plain or not tensor.size:
        return _dense(name, values, attachments)
    if layout.gaps or layout.offset or any(shape[axis] == 1 for axis in layout.broadcast):
        filler = np.nan if dtypes.is_float(tensor.dtype) else -1
        block = dtypes.convert(np.full(layout.span(shape), filler), tensor.dtype)
        strides = [stride * block.itemsize for stride in layout.strides(shape)]
        np.ndarray(shape, block.dtype, block.view(np.uint8), layout.offset * block.itemsize, strides)[...] = (
            values
        )
        return _dense(name, block, attachments) + _as_strided(tensor)
    stored = values[tuple(slice(1 if axis in layout.broadcast else None) for axis in range(len(shape)))]
    source = _dense(name, stored.transpose(layout.order) if layout.order else stored, attachments)
    source += f".permute{tuple(np.argsort(layout.order).tolist())}" if layout.order else ""
    return source + (f".expand({', '.join(map(str, shape))})" if layout.broadcast else "")


def _as_strided(tensor: Tensor) -> str:
    offset = f", {tensor.layout.offset}" if tensor.layout.offset else ""
    return f".as_strided({tensor.shape}, {tensor.layout.strides(tensor.shape)}{offset})"


def _untouched(dtype: str) -> int:
    """Fills the memory round a tensor. A stray write may be a NaN, so floats get an unlikely number."""
    if dtypes.is_float(dtype):
        return -109
    least, most = dtypes.integer_range(dtype)
    return -1 if least else most  # the worker's poison, which the write is known to change


def _buffer_round(name: str, tensor: Tensor, attachments: Attachments) -> list[str]:
    size = tensor.layout.span(tensor.shape) + _BAND
    return [
        f"buffer = torch.full(({size},), {_untouched(tensor.dtype)}, dtype=torch.{tensor.dtype})",
        f"inside = torch.arange(len(buffer)){_as_strided(tensor)}",
        f"buffer[inside] = {_dense(name, tensor.values, attachments)}.cpu()",
        "buffer = buffer.to(device)",
    ]


def _beside(tensor: Tensor, attachments: Attachments) -> tuple[list[str], comparison.Comparison]:
    """The elements of the buffer that are not the tensor's."""
    own = math.prod(extent for axis, extent in enumerate(tensor.shape) if axis not in tensor.layout.broadcast)
    untouched = dtypes.convert(
        np.full(tensor.layout.span(tensor.shape) + _BAND - own, _untouched(tensor.dtype)), tensor.dtype
    )
    actual = f"actual = np.delete({_as_array('buffer', tensor.dtype)}, inside.flatten().numpy())"
    return [f"{actual}  # the memory round the tensor"], comparison.of_unchanged(untouched, attachments)


def _poisoning(finding: Finding) -> list[str]:
    values = expectation_of(finding).values.values()
    sizes = sorted(value.data.size * dtypes.numpy_dtype(value.dtype).itemsize for value in values)[-4:]
    return [
        f"junk = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in {sizes * 2}]",
        "del junk  # the allocator hands these blocks out again, so what is never written shows",
    ]
