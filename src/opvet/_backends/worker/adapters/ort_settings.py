"""`--option` pairs, checked, and sorted by the four places in which ONNX Runtime takes a setting."""

from __future__ import annotations

import importlib
import mmap
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import onnx_case, ort_optimizers

_TRUTH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


@dataclass
class SessionSettings:
    """The options of one session."""

    attributes: dict[str, Any] = field(default_factory=dict)  # of SessionOptions
    entries: dict[str, str] = field(default_factory=dict)  # session configuration
    provider: dict[str, str] = field(default_factory=dict)
    disabled: list[str] = field(default_factory=list)


def attributes(ort: Any) -> list[str]:
    """The names that can be set on SessionOptions."""
    return [name for name, member in vars(ort.SessionOptions).items() if isinstance(member, property)]


def parse(ort: Any, options: Mapping[str, str]) -> SessionSettings:
    """Sort options by where they are set. Raises ValueError for a value of the wrong type."""
    settings = SessionSettings()
    for key, text in options.items():
        if key == "disabled_optimizers":
            settings.disabled = [name.strip() for name in text.split(",") if name.strip()]
        elif key in attributes(ort):
            settings.attributes[key] = _typed(key, text, getattr(ort.SessionOptions(), key))
        elif "." in key:
            settings.entries[key] = text
        elif key != ort_optimizers.KEEP_CASTS:
            settings.provider[key] = text
    return settings


def check(
    ort: Any, options: Mapping[str, str], provider: str, plug_in: str, optimizers: Sequence[str]
) -> None:
    """Raises ValueError for an option that ONNX Runtime would pass over in silence."""
    settings = parse(ort, options)
    core = ort.capi.onnxruntime_pybind11_state.__file__
    library = importlib.import_module(plug_in).get_library_path() if plug_in else core
    for key in options:
        if key == ort_optimizers.KEEP_CASTS or (key in settings.provider and provider == "CPU"):
            guess = onnx_case.suggestion(key, [*attributes(ort), "disabled_optimizers"])
            raise ValueError(
                f"--option {key} is no setting of ONNX Runtime.{guess} Name an attribute of "
                "SessionOptions, a session entry such as session.disable_prepacking, "
                "disabled_optimizers, or an option of a provider other than the CPU's."
            )
    for key in settings.provider if provider == "WebGpu" else ():
        if not _mentions(library, f".{key}"):
            raise ValueError(
                f"--option {key} is no option of WebGPU. Its webgpu_provider_options.h lists them."
            )
    for name in settings.disabled:
        newer_rule = re.fullmatch(r"\w+(Fusion|Elimination|Rewrite)", name) and _mentions(core, name)
        if name not in optimizers and not newer_rule:
            guess = onnx_case.suggestion(name, optimizers) or " Names are like ConstantFolding."
            raise ValueError(f"--option disabled_optimizers: {name!r} is nothing it can turn off.{guess}")
    for key in settings.entries:
        if not key.startswith("ep.") and not _mentions(core, key):
            raise ValueError(
                f"--option {key} is no session entry of ONNX Runtime {ort.__version__}. "
                "Its onnxruntime_session_options_config_keys.h lists them."
            )


def _mentions(path: str, word: str) -> bool:
    """Whether a library holds a string that ends in `word`. No API lists its keys or its rules."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        return library.find(word.encode() + b"\0") >= 0


def _typed(key: str, text: str, default: Any) -> Any:
    """`text` as a value of the type that a SessionOptions attribute has."""
    if isinstance(default, str):
        return text
    choices = _TRUTH if isinstance(default, bool) else getattr(type(default), "__members__", None)
    if choices is None:
        if not re.fullmatch(r"-?\d{1,9}", text):
            raise ValueError(f"--option {key}={text}: give a whole number.")
        return int(text)
    for name, value in choices.items():
        if text.lower() in (name.lower(), str(int(value))):
            return value
    raise ValueError(f"--option {key}={text}: choose from {', '.join(choices)}.")


def source(value: Any) -> str:
    """The value of an attribute as Python, for a repro."""
    return f"ort.{type(value).__name__}.{value.name}" if hasattr(value, "name") else repr(value)
