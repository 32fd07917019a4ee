"""A PyTorch case as lines of a repro: a function, its inputs as they lay in memory, and the call.

This module is a `ReproWriter`.
"""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..._program import Layout, Program, Tensor, dtypes
from ..._program.sequence import calls_of
from ..literals import Attachments, factory_call, nested, numpy_source, readable_dtype
from ..repro import ReproCase, Steps
from .interpreter import differentiated
from .kernel_repro import add_pytest_case, opening
from .numbers import with_parameters
from .patches import patched_speller
from .source import Spelling, call_source, function_source, kernel_of, literal, variables
from .spelling import speller

_BAND = 64  # elements after a tensor that a stray write may hit
_USUAL_NAMES = {"self": "x", "input": "x", "tensors": "x", "inputs": "x", "weight": "w"}
_SCRIPT_NAMES = """actual attempt buffer ctypes data device error expected faulthandler importlib inside junk
    model np os outputs platform spec specified status subprocess sys tolerance torch wrong
    chunk_rows repeated window config ct exir execute lowered options partitioners vk
    flex kept loaded kernel opened only opvet report"""
RESERVED = frozenset([*_SCRIPT_NAMES.split(), *keyword.kwlist, *dir(builtins)])
_USER_MODEL = "_backends/worker/user_model.py"
_FROM_NUMPY_ONLY = ("uint16", "uint32", "uint64")


def variable_for(argument: str) -> str:
    return _USUAL_NAMES.get(argument, argument.lower())


def as_array(value: str, dtype: str) -> str:
    return f"{value}{'' if readable_dtype(dtype) == dtype else '.cpu().float()'}.numpy(force=True)"


def shares_memory(first: str, second: str) -> str:
    return f"{first}.untyped_storage().data_ptr() == {second}.untyped_storage().data_ptr()"


def dtype_text(dtype: str) -> str:
    return f"torch.{dtype}"


def driver_source(program: Program, runtime: str) -> str:
    return ""


def steps(case: ReproCase, attachments: Attachments) -> Steps:
    program, wrapper = case.program, case.adapter["run"]
    definitions = _adapter_definitions(case)
    setup: list[str] = []
    if kernel := kernel_of(program):
        definitions.append(opening(kernel, program, attachments))
    values = variables(program) | {
        name: f"outputs[{program.outputs.index(name)}]" for name in program.outputs
    }
    if case.own_calls:
        setup, call, values = _own_file(case, attachments)
    elif (calls := calls_of(program)) and not kernel and _is_called_again(case):
        shared, parameters = with_parameters(calls)
        definitions.append(
            function_source(shared, spell=_speller(shared, calls[-1], case), numbers=parameters).rstrip()
        )
        setup += [f"loaded = {_function(program, 'model', wrapper)}", *["kept = []"] * case.keeps]
        for place, one in enumerate(calls):
            numbers = [literal(each[place], {}) for each in parameters.values()]
            call = [
                f"outputs = loaded({', '.join([*map(variables(one).__getitem__, one.inputs), *numbers])})"
            ]
            setup += _inputs(one, wrapper, attachments, case.watched if one is calls[-1] else None)
            setup += _as_earlier(call, case) if one is not calls[-1] else []
    else:
        for number, earlier in enumerate(program.earlier, 1):
            name = f"earlier_{number}"
            definitions.append(_definition(earlier, name, case))
            setup += [
                *_inputs(earlier, wrapper, attachments),
                *_as_earlier([_call(earlier, name, wrapper)], None),
            ]
        definitions.append(_definition(program, "model", case))
        setup += (inputs := _inputs(program, wrapper, attachments, None if kernel else case.watched))
        call = [f"outputs = {_call(program, 'model', wrapper)}"]
    if case.on_device and "definitions" not in case.adapter:  # with those, PyTorch does not run the model
        if case.poisoned:
            sizes = sorted(case.poisoned)[-4:] * 2
            setup += [
                f"junk = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in {sizes}]",
                "del junk  # the allocator hands these blocks out again, so what is never written shows",
            ]
        if case.waits:
            call.append("outputs = [output.cpu() for output in outputs]  # waits for the device")
    text = "\n\n".join(definitions)
    imports = ["import torch.nn.functional as F"] if re.search(r"\bF\.", text) else []
    if kernel:
        add_pytest_case(kernel, program, inputs, attachments)
        overrun = ("np.array([len(kernel.overrun)])", np.zeros(1, np.int64)) if case.watched else None
        return Steps([text], setup, call, values, imports, overrun)
    beside = None if case.watched is None else _beside(program.inputs[case.watched])
    changed = "sum(not torch.allclose(now, was, 0, 0, equal_nan=True) for now, was in kept)"
    return Steps([text], setup, call, values, imports, beside, changed)


def _is_called_again(case: ReproCase) -> bool:
    """Whether the adapter's wrapper serves several calls. One that marks dynamic axes lowers at each."""
    return "DYNAMIC" not in case.adapter["run"]


def _as_earlier(call: list[str], case: ReproCase | None) -> list[str]:
    keeping = ["kept += [(output, output.clone()) for output in outputs]"] if case and case.keeps else []
    return [*call[:-1], f"{call[-1]}  # the fault needs this call first", *keeping]


def _usual_speller(program: Program, case: ReproCase) -> Spelling:
    """Where functions are patched, the calls are written as the worker has them, so that both agree."""
    patched = case.adapter.get("patched", "").split()
    return patched_speller(program, patched) if patched else speller(program)


def _speller(shared: Program, last: Program, case: ReproCase) -> Spelling:
    """A call with a number that varies is written as the worker has it."""
    usual, plain = _usual_speller(last, case), dict(zip(shared.nodes, last.nodes, strict=True))
    return lambda node, names: (
        usual(plain[node], names) if node.args == plain[node].args else call_source(node, names)
    )


def _own_file(case: ReproCase, attachments: Attachments) -> tuple[list[str], list[str], dict[str, str]]:
    """The setup, call and values of a script that runs the user's own file, as the worker does."""
    last, wrapper = case.own_calls[-1], case.adapter["run"]
    helper = attachments.file("user_model.py", (Path(__file__).parents[2] / _USER_MODEL).read_bytes())
    setup = [
        f"sys.path.insert(0, os.path.dirname({helper}))",
        "import user_model",
        f"model, own = user_model.open_file({last['file']!r})",
        "model = model.to(device) if isinstance(model, torch.nn.Module) else model",
        f"loaded, kept = {wrapper.replace('CONSTANTS', '[]')}, []",
        f"torch.set_grad_enabled({bool(last['backward'])})",
    ]
    for request in case.own_calls:
        tensors = {f"x{place}": _tensor_of(entry) for place, entry in enumerate(request["inputs"])}
        setup += _inputs(Program("aten", tensors, (), ()), wrapper, attachments)
        setup += [f"{name}.requires_grad_()" for name, tensor in tensors.items() if tensor.requires_grad]
        how = {key: request[key] for key in ("keywords", "form", "differentiate", "changed")}
        setup.append(f"how = dict({how!r}, numbers={literal(tuple(request['numbers']), {})})")
        call = [f"outputs = user_model.call_on({', '.join(['loaded, model, own, how', *tensors])})"]
        setup += _as_earlier(call, case) if request is not last else []
    values = {case.rename(entry["name"]): f"x{place}" for place, entry in enumerate(last["inputs"])}
    values |= {
        case.rename(name): f"user_model.state_of(model)[{key!r}]" for name, key in last["watched"].items()
    }
    places = [*zip(case.program.outputs, last["results"], strict=False)]
    places += [(case.rename(name), place) for name, place in last["effects"].items() if place >= 0]
    return setup, call, values | {name: f"outputs[{place}]" for name, place in places}


def _tensor_of(entry: Mapping[str, Any]) -> Tensor:
    values, layout = entry["values"], Layout()
    if "strides" in entry:
        layout = replace(
            Layout.of(values.shape, entry["strides"], entry["offset"]), block=entry.get("block", 0)
        )
    return Tensor.of(values, layout=layout, requires_grad="requires_grad" in entry)


def _adapter_definitions(case: ReproCase) -> list[str]:
    """The adapter's line for each option that only the case sets, and then its own definitions."""
    lines, options = case.adapter, case.program.options
    own = [lines.get(f"{key}={text}") for key, text in options.items() if key not in case.options]
    return [f"{text}\n" for text in ("\n".join(filter(None, own)), lines.get("definitions")) if text]


def _definition(program: Program, name: str, case: ReproCase) -> str:
    source = function_source(program, spell=_usual_speller(program, case))
    return source.replace("def model(", f"def {name}(", 1).rstrip()


def _inputs(
    program: Program, wrapper: str, attachments: Attachments, watched: str | None = None
) -> list[str]:
    """The input `watched` is put inside a `buffer`, whose other elements must stay as they are."""
    lines, names, gradients = [], variables(program), differentiated(program)
    for block in sorted({tensor.layout.block for tensor in program.inputs.values()} - {0}):
        group = [tensor for tensor in program.inputs.values() if tensor.layout.block == block]
        size = max(tensor.layout.span(tensor.shape) for tensor in group)
        lines.append(f"_memory{block} = torch.zeros({size}, dtype=torch.{group[0].dtype}, device=device)")
    for name, tensor in program.inputs.items():
        variable, kinds = names[name], tensor.layout.kinds
        if name == watched:
            lines += _buffer_round(variable, tensor, attachments)
            source = f"buffer{_as_strided(tensor)}"
        elif tensor.layout.block:
            values = _dense(variable, tensor.values, attachments)
            source = f"_memory{tensor.layout.block}{_as_strided(tensor)}.copy_({values})"
        else:
            source = laid_out(variable, tensor, attachments)
        remark = f"  # {', '.join(kinds)}" if "as_strided" in source and kinds else ""
        lines.append(f"{variable} = {source}{'.requires_grad_()' if name in gradients else ''}{remark}")
        marked = () if "DYNAMIC" in wrapper else tensor.dynamic
        lines += [f"torch._dynamo.maybe_mark_dynamic({variable}, {axis})" for axis in marked]
        if tensor.constant and gradients:
            lines.append(f"torch._dynamo.mark_static_address({variable}, guard=False)  # as a weight is")
    return lines


def _call(program: Program, name: str, wrapper: str) -> str:
    names = variables(program)
    return f"{_function(program, name, wrapper)}({', '.join(names[each] for each in program.inputs)})"


def _function(program: Program, name: str, wrapper: str) -> str:
    """The function `name`, inside the adapter's expression `wrapper`."""
    inputs = list(enumerate(program.inputs.values()))
    words = {
        "model": name,
        "CONSTANTS": str([place for place, tensor in inputs if tensor.constant]),
        "DYNAMIC": str({place: tensor.dynamic for place, tensor in inputs if tensor.dynamic}),
    }
    function = re.sub(rf"\b({'|'.join(words)})\b", lambda word: words[word[0]], wrapper)
    return f"kernel.checked({function}, {dict(program.options)!r})" if kernel_of(program) else function


def _dense(name: str, values: np.ndarray, attachments: Attachments) -> str:
    """A contiguous tensor on the device."""
    dtype = dtypes.name_of(values.dtype)
    keywords = "device=device" if dtype == "float32" else f"dtype=torch.{dtype}, device=device"
    if dtype in _FROM_NUMPY_ONLY:
        return f"torch.from_numpy({numpy_source(name, values, attachments)}).to(device)"
    if factory := factory_call(values, keywords):
        return f"torch.{factory}"
    if inline := nested(values):
        return f"torch.tensor({inline}, {keywords})"
    values = np.asarray(values, order="C")
    if readable_dtype(dtype) == dtype:
        return f"torch.from_numpy({attachments.array(name, values)}).to(device)"
    bits = attachments.array(name, values.view(f"i{values.itemsize}"))
    return f"torch.from_numpy({bits}).view(torch.{dtype}).to(device)"


def laid_out(name: str, tensor: Tensor, attachments: Attachments) -> str:
    """An expression for the tensor in its layout. Views are made on the device: a copy may not keep them."""
    layout, shape, values = tensor.layout, tensor.shape, tensor.values
    if layout.plain or not tensor.size:
        return _dense(name, values, attachments)
    if layout.gaps or layout.offset or any(shape[axis] == 1 for axis in layout.broadcast):
        filler = np.nan if dtypes.is_float(tensor.dtype) else -1
        block = dtypes.convert(np.full(layout.span(shape), filler), tensor.dtype)
        strides = [stride * block.itemsize for stride in layout.strides(shape)]
        view = np.ndarray(shape, block.dtype, block.view(np.uint8), layout.offset * block.itemsize, strides)
        view[...] = values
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


def _beside(tensor: Tensor) -> tuple[str, np.ndarray]:
    """The elements of the buffer that are not the tensor's, and what they must hold."""
    own = math.prod(extent for axis, extent in enumerate(tensor.shape) if axis not in tensor.layout.broadcast)
    untouched = np.full(tensor.layout.span(tensor.shape) + _BAND - own, _untouched(tensor.dtype))
    source = f"np.delete({as_array('buffer', tensor.dtype)}, inside.flatten().numpy())"
    return source, dtypes.convert(untouched, tensor.dtype)
