"""Reading an `.mxr` file, which is one MessagePack map, without MIGraphX."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from ...._errors import InvalidProgram, UsageError
from ...._program import dtypes
from ..files import MOST_NODES
from .instructions import Instruction, Module, Shape, Unmapped, dtype_of


def read_saved(path: Path) -> Module:
    """Read the main module of a saved program. Raises UsageError, Unmapped or InvalidProgram."""
    try:
        saved = msgpack.unpackb(path.read_bytes())
        if saved.get("targets") or saved.get("target"):
            raise UsageError(
                f"{path} is already compiled, so it no longer says what it should compute. "
                "Save the program before p.compile(), or give the model that it came from."
            )
        return _main(saved["modules"])
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"{path} is truncated, or is no MIGraphX program. Write it again with migraphx.save; or, where "
            f"MIGraphX is installed, run `migraphx-driver read {path.name} --py -o program.py` and give that."
        ) from error


def _main(saved: dict[str, Any]) -> Module:
    if sum(len(module["nodes"]) for module in saved.values()) > MOST_NODES:
        raise InvalidProgram(f"it has more than {MOST_NODES:,} instructions")
    modules = {name: Module(name) for name in saved}
    known: dict[str, Instruction] = {}
    for name, module in modules.items():  # a module comes before those that read its values
        for node in saved[name]["nodes"]:
            op, attributes = node["name"], node["operator"] or {}
            label = f"{op}{node['output'].removeprefix('main:')}"
            if op == "@param":
                instruction = Instruction(op, str(attributes["parameter"]), shape=_shape(node["shape"]))
            elif op == "@literal":
                instruction = _literal(label, node["literal"])
            else:
                inputs = tuple(known[item] for item in node["inputs"])
                inner = tuple(modules[item] for item in node.get("module_inputs", ()))
                instruction = Instruction(str(op), label, dict(attributes), inputs, inner)
            known[node["output"]] = instruction
            module.instructions.append(instruction)
    return modules["main"]


def _shape(saved: dict[str, Any]) -> Shape:
    dtype = dtype_of(saved["type"])
    if ranges := saved.get("dynamic_dimensions"):
        if not all({"min", "max"} <= set(each) or "range" in each for each in ranges):
            raise Unmapped("a symbolic shape")
        bounds = [each.get("range", each) for each in ranges]
        return Shape.dynamic(dtype, tuple((each["min"], each["max"]) for each in bounds))
    return Shape(dtype, tuple(saved["lens"]), tuple(saved["strides"]))


def _literal(label: str, saved: dict[str, Any]) -> Instruction:
    if "data" not in saved:  # an operand that is left out, or an empty one
        return Instruction("undefined", label)
    shape, data = _shape(saved["shape"]), saved["data"]
    joined = data if isinstance(data, bytes) else b"".join(data)  # long data comes in parts
    memory = np.frombuffer(joined, np.uint8 if shape.dtype == "bool" else dtypes.numpy_dtype(shape.dtype))
    return Instruction(
        "@literal", label, shape=shape, memory=memory != 0 if shape.dtype == "bool" else memory
    )
