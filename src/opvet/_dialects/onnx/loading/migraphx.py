"""A MIGraphX program, from a script or an `.mxr` file, as an ONNX Model."""

from __future__ import annotations

import contextlib
import math
import os
import random
import runpy
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...._errors import InvalidProgram, UsageError, first_line
from ...loading import MigraphxModel
from ..inputs import by_input
from ..migraphx import binding
from ..migraphx.instructions import SPELLINGS, Instruction, Module, Unmapped, ancestors
from ..migraphx.lowering import Lowering
from ..migraphx.saved import read_saved
from ..model import Feeding, open_model, with_inputs

# A printed program spells its attributes as JSON does, and its literals as C++ does.
_PRINTED = {"true": True, "false": False, "null": None, "inf": math.inf, "nan": math.nan}


def open_program(path: Path, feeding: Feeding) -> MigraphxModel:
    """Read the program without MIGraphX. Raises UsageError."""
    lowering = Lowering(feeding.shapes, {name: values.shape for name, values in feeding.given.items()})
    try:
        if path.suffix.lower() == ".mxr":
            return _lowered(path, read_saved(path), lowering, feeding)
        built = _run_script(path, lowering)
        if built.onnx is None:
            model = _lowered(path, built.main, lowering, feeding)
        else:
            model = _parsed(built, feeding)
        return replace(model, conversions=tuple(built.conversions))
    except Unmapped as error:
        raise UsageError(
            f"{path} uses what opvet cannot map to ONNX: {error}. Verify the ONNX model that it came from, "
            "or end the program before that instruction."
        ) from None
    except InvalidProgram as error:
        raise UsageError(f"{path} is no valid MIGraphX program: {error}. Fix it.") from None


def _run_script(path: Path, lowering: Lowering) -> binding.program:
    """The program that a script saves or compiles; else the one in `p` or any variable; else the last."""
    reading = binding.Reading(path, lowering)
    names: dict[str, Any] = {}
    try:
        with _as_the_driver_would(path, reading):
            names = runpy.run_path(str(path), {"migraphx": binding, **_PRINTED}, "__main__")
    except binding.Built as stop:
        return stop.built
    except (Unmapped, InvalidProgram, UsageError):
        raise
    except (Exception, SystemExit) as error:
        if not (isinstance(error, SystemExit) and not error.code):
            raise UsageError(_failure(path, error)) from error
    for found in (
        *reversed(reading.saved.values()),
        names.get("p"),
        *names.values(),
        *reversed(reading.made),
    ):
        if isinstance(found, binding.program):
            return found
    raise UsageError(f"{path} builds no program. Leave a migraphx.program() in a variable `p`.")


def _failure(path: Path, error: BaseException) -> str:
    lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == str(path)]
    where = f" at line {lines[-1]}" if lines else ""
    owner = getattr(error, "obj", None)
    if isinstance(error, AttributeError) and (owner is binding or type(owner).__module__ == binding.__name__):
        return (
            f"{path} uses `{error.name}`{where}. opvet reads programs without MIGraphX, and has only the "
            "calls that build one. Save the program with migraphx.save, and give the .mxr file."
        )
    return f"{path} failed{where}: {type(error).__name__}: {first_line(error)}. Fix it."


@contextlib.contextmanager
def _as_the_driver_would(path: Path, reading: binding.Reading) -> Iterator[None]:
    """Give a script our module as `migraphx`, no arguments, and the same random weights each time."""
    installed, arguments, folders = sys.modules.get("migraphx"), sys.argv, list(sys.path)
    states, token = (random.getstate(), np.random.get_state()), binding.READING.set(reading)
    sys.modules["migraphx"], sys.argv = binding, [str(path)]
    sys.path.insert(0, str(path.parent))
    random.seed(0)
    np.random.seed(0)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            yield
    finally:
        binding.READING.reset(token)
        random.setstate(states[0])
        np.random.set_state(states[1])
        sys.argv, sys.path[:] = arguments, folders
        sys.modules.pop("migraphx", None)
        if installed:
            sys.modules["migraphx"] = installed


def _parsed(built: binding.program, feeding: Feeding) -> MigraphxModel:
    shapes = {name: tuple(lens) for name, lens in built.shapes.items() if name not in feeding.given}
    feeding = replace(feeding, shapes={**shapes, **feeding.shapes})
    if isinstance(built.onnx, Path):
        model = open_model(built.onnx, feeding)
        return MigraphxModel(model.program, model.original, model.notes)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "buffer.onnx")
        file.write_bytes(built.onnx or b"")
        model = open_model(file, feeding)
    return MigraphxModel(model.program, None, model.notes)


def _lowered(path: Path, main: Module, lowering: Lowering, feeding: Feeding) -> MigraphxModel:
    names = [parameter.label for parameter in main.parameters]
    given = by_input(feeding.given, names, names, feeding.ordered)
    if given.keys() != feeding.given.keys():
        lowering = Lowering(feeding.shapes, {name: values.shape for name, values in given.items()})
    graph, inputs, opsets = lowering.graph(main)
    shapes = {parameter.label: lowering.shape_of(parameter) for parameter in main.parameters}
    for name in given.keys() & shapes.keys():
        given[name] = np.atleast_1d(given[name])
        if given[name].shape == shapes[name].lens:
            given[name] = given[name][tuple(map(slice, shapes[name].compact))]
    unknown = {name: lens for name, lens in feeding.shapes.items() if name not in shapes}
    model = with_inputs(path, graph, inputs, opsets, replace(feeding, given=given, shapes=unknown))
    notes = [f"{path.name} is a MIGraphX program. Its instructions were read as ONNX nodes."]
    feeds = {name: model.program.inputs[name].values for name in shapes}
    native: dict[str, Any] = {
        "inputs": [(name, np.broadcast_to(feeds[name], shape.lens)) for name, shape in shapes.items()],
        "outputs": list(graph.outputs),
    }
    unchanged = all(lowering.shape_of(item) == item.shape for item in main.parameters)
    if path.suffix.lower() == ".mxr" and unchanged:
        native["mxr"] = os.fspath(path)
    else:
        native["instructions"] = _listing(main, lowering)
    return MigraphxModel(model.program, None, (*notes, *model.notes), native)


def _listing(module: Module, lowering: Lowering | None) -> list[dict[str, Any]]:
    """The calls that build a module. Running the script again would draw other weights."""
    listed: list[dict[str, Any]] = []
    places: dict[Instruction, int] = {}
    returning = Instruction("@return", "", inputs=module.results)
    for item in ancestors((*module.parameters, returning)):
        entry: dict[str, Any] = {"op": item.op, "label": item.label, "attributes": dict(item.attributes)}
        entry["inputs"] = [places[operand] for operand in item.inputs]
        entry["modules"] = [_listing(inner, None) for inner in item.modules]
        if item.shape:
            shape = lowering.shape_of(item) if lowering and item.op == "@param" else item.shape
            entry["shape"] = {"type": SPELLINGS[shape.dtype], "lens": shape.lens, "strides": shape.strides}
            entry["memory"] = item.memory
        places[item] = len(listed)
        listed.append(entry)
    return listed
