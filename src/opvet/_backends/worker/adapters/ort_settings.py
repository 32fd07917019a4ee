"""`--option` pairs, sorted by the four places in which ONNX Runtime takes a setting."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import ort_optimizers

_TRUTH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


@dataclass
class Settings:
    attributes: dict[str, Any] = field(default_factory=dict)  # of SessionOptions
    entries: dict[str, str] = field(default_factory=dict)  # session configuration
    provider: dict[str, str] = field(default_factory=dict)
    disabled: list[str] = field(default_factory=list)


def attributes(ort: Any) -> list[str]:
    return [name for name, member in vars(ort.SessionOptions).items() if isinstance(member, property)]


def parse(ort: Any, options: Mapping[str, str]) -> Settings:
    settings = Settings()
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
    return f"ort.{type(value).__name__}.{value.name}" if hasattr(value, "name") else repr(value)
