"""ExecuTorch's delegates, each as the Python that makes its partitioner.

The worker runs that text and a repro holds it, so the two cannot differ. An option gets into it only as a
literal, or as a name from a fixed list.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Parser = Callable[[str], str]
"""An option's value as Python. Raises ValueError with what the option takes."""

_OPERATOR = re.compile(r"[A-Za-z_]\w*\.[A-Za-z_]\w*\.[A-Za-z_]\w*", re.ASCII)


def _flag(text: str) -> str:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("True or False")
    return str(text.lower() in ("true", "1"))


def _member(owner: str, *names: str) -> Parser:
    def parse(text: str) -> str:
        if text.upper() not in names:
            raise ValueError(" or ".join(names))
        return f"{owner}.{text.upper()}"

    return parse


def _numbers(count: int) -> Parser:
    def parse(text: str) -> str:
        parts = [part.strip() for part in text.strip("()[]").split(",")]
        if len(parts) != count or not all(part.isdecimal() for part in parts):
            raise ValueError(
                "a whole number" if count == 1 else f"{count} whole numbers, with commas between"
            )
        return repr(ast.literal_eval(",".join(str(int(part)) for part in parts)))

    return parse


def _kept(options: Mapping[str, str]) -> list[str]:
    names = [name.strip() for name in options.get("keep", "").split(",") if name.strip()]
    if not all(map(_OPERATOR.fullmatch, names)):
        raise ValueError(
            f"keep={options['keep']} is no list of operators. Name each with its overload, such as "
            "keep=aten._softmax.default,aten.gt.Tensor."
        )
    return names


@dataclass(frozen=True)
class Delegate:
    """How to lower to one delegate, and which options it takes."""

    name: str
    runtime: str = ""  # its name in the runtime's registry
    imports: Sequence[str] = ()
    make: Callable[[Sequence[str]], str] | None = None  # the partitioner, from `options` and what to keep
    settings: Mapping[str, Parser] = field(default_factory=dict)
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    switches: Sequence[str] = ()
    narrows: Callable[[Mapping[str, Any]], dict[str, str]] = lambda options: {}
    keeps: bool = True
    pack: int = 24
    operators: Callable[[], Collection[str]] = tuple  # that it may take, where it lists them
    dtypes: str = ""

    def setting(self, key: str, text: str) -> str:
        try:
            return f"options[{key!r}] = {self.settings[key](text)}"
        except ValueError as error:
            raise ValueError(f"{key} cannot be {text!r}. It takes {error}.") from None

    def call(self, options: Mapping[str, str]) -> str:
        """The expression that makes the partitioner from `options`."""
        return self.make(_kept(options)) if self.make else ""

    def source(self, options: Mapping[str, str]) -> list[str]:
        """Lines that define `options` and `partitioners()`."""
        if self.make is None:
            return ["partitioners = list  # no delegate"]
        lines = [self.setting(key, text) for key, text in options.items() if key in self.settings]
        return [*self.imports, "options = {}", *lines, f"partitioners = lambda: [{self.call(options)}]"]


def _xnnpack(kept: Sequence[str]) -> str:
    names = [name.partition(".")[2] for name in kept]
    configs = f"configs=[c for c in config.ALL_PARTITIONER_CONFIGS if c.target_name not in {names}], "
    return f"XnnpackPartitioner({configs if kept else ''}**options)"


def _vulkan(kept: Sequence[str]) -> str:
    blocked = ", ".join(f"exir.dialects._ops.ops.edge.{name}" for name in kept)
    return f"VulkanPartitioner(options{f', operator_blocklist=[{blocked}]' if kept else ''})"


def _xnnpack_operators() -> set[str]:
    from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS

    return {f"aten.{config.target_name.partition('.')[0]}" for config in ALL_PARTITIONER_CONFIGS}


def _vulkan_operators() -> set[str]:
    from executorch.backends.vulkan.op_registry import vulkan_supported_ops

    return {op._schema.name.replace("::", ".") for op in vulkan_supported_ops if hasattr(op, "_schema")}


def _coreml(kept: Sequence[str]) -> str:
    skipped = f", skip_ops_for_coreml_delegation={list(kept)}" if kept else ""
    return f"CoreMLPartitioner(compile_specs=CoreMLBackend.generate_compile_specs(**options){skipped})"


def _mps(kept: Sequence[str]) -> str:
    return "MPSPartitioner([CompileSpec('use_fp16', bytes([options.get('use_fp16', False)]))])"


def _floats_in(half: bool) -> dict[str, str]:
    return {"float64": "float16", "float32": "float16"} if half else {"float64": "float32"}


_PACKINGS = ("TENSOR_WIDTH_PACKED", "TENSOR_HEIGHT_PACKED", "TENSOR_CHANNELS_PACKED")
_VULKAN_FLAGS = """force_fp16 downcast_64_bit skip_bool_tensors require_dynamic_shapes small_texture_limits
    skip_memory_planning skip_tag_memory_metadata"""

DELEGATES = {
    delegate.name: delegate
    for delegate in (
        Delegate("portable", keeps=False),
        Delegate(
            "xnnpack",
            "XnnpackBackend",
            [
                "from executorch.backends.xnnpack.partition import config",
                "from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner",
            ],
            _xnnpack,
            {"per_op_mode": _flag, "force_non_static_weights_for_f32_linear": _flag},
            switches=["per_op_mode=True"],
            operators=_xnnpack_operators,
            dtypes="float32 float16",
        ),
        Delegate(
            "vulkan",
            "VulkanBackend",
            [
                "from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner",
                "from executorch.backends.vulkan.serialization import vulkan_graph_schema as vk",
            ],
            _vulkan,
            {
                "storage_type_override": _member("vk.VkStorageType", "BUFFER", "TEXTURE_3D", "TEXTURE_2D"),
                "memory_layout_override": _member("vk.VkMemoryLayout", *_PACKINGS),
                "texture_limits": _numbers(3),
                "buffer_limit": _numbers(1),
                **dict.fromkeys(_VULKAN_FLAGS.split(), _flag),
            },
            axes={
                "storage_type_override": ["BUFFER"],
                "memory_layout_override": _PACKINGS[1:],
                "force_fp16": ["True"],
            },
            switches=["storage_type_override=BUFFER", "skip_memory_planning=True"],
            narrows=lambda options: _floats_in(options.get("force_fp16", False)),
            operators=_vulkan_operators,
            dtypes="float32 float16 int32 int8 uint8 bool",  # 64 bits are cut to 32, for the same shaders
            pack=10,  # it throws on many nodes that it has accepted, and each of those costs a pack
        ),
        Delegate(
            "coreml",
            "CoreMLBackend",
            [
                "import coremltools as ct",
                "from executorch.backends.apple.coreml.compiler import CoreMLBackend",
                "from executorch.backends.apple.coreml.partition import CoreMLPartitioner",
            ],
            _coreml,
            {
                "compute_precision": _member("ct.precision", "FLOAT16", "FLOAT32"),
                "compute_unit": _member("ct.ComputeUnit", "ALL", "CPU_ONLY", "CPU_AND_GPU", "CPU_AND_NE"),
            },
            switches=["compute_unit=CPU_ONLY", "compute_precision=FLOAT32"],
            narrows=lambda options: _floats_in("FLOAT32" not in str(options.get("compute_precision"))),
        ),
        Delegate(
            "mps",
            "MPSBackend",
            [
                "from executorch.backends.apple.mps.partition import MPSPartitioner",
                "from executorch.exir.backend.compile_spec_schema import CompileSpec",
            ],
            _mps,
            {"use_fp16": _flag},
            narrows=lambda options: _floats_in(options.get("use_fp16", False)),
            keeps=False,
        ),
    )
}
