"""The line of a model's own code that makes a call."""

from __future__ import annotations

import linecache
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

Frames = Iterator[tuple[str, int, str]]
"""A file, a line's number and perhaps its text for each frame of a stack, from the inside out."""

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OPVET = str(Path(__file__).parents[3]) + os.sep


def live_frames() -> Frames:
    """The frames of the model that is being recorded."""
    for frame, number in traceback.walk_stack(None):
        if frame.f_code.co_name == "record" and frame.f_code.co_filename.startswith(_OPVET):
            return
        yield frame.f_code.co_filename, number, ""


def frames_in(stack_trace: str) -> Frames:
    """The frames that an exported program has stored for a node."""
    for file, number, text in reversed(re.findall(r'File "(.*)", line (\d+).*\n(.*)', stack_trace)):
        yield file, int(number), text


def code_line(module: str, frames: Frames, path: Path | None) -> str:
    """Such as "module encoder.pool, model.py:12: return F.avg_pool2d(x, 2)". Either half may be missing.

    A model that is made only of PyTorch's own layers gets the line of `path` that sets `model`.
    """
    theirs = (_TORCH, _OPVET, "<")
    own = (each for each in frames if not each[0].startswith(theirs) and "/torch/nn/" not in each[0])
    file, number, text = next(own, ("", 0, ""))
    if not file and path and path.suffix.lower() == ".py":
        lines = enumerate(linecache.getlines(str(path)), 1)
        file, number = next(((str(path), at) for at, line in lines if re.match(r"model\b", line)), ("", 0))
    place = file and f"{os.path.basename(file)}:{number}: {(text or linecache.getline(file, number)).strip()}"
    return ", ".join(filter(None, (module and f"module {module}", place.removesuffix(": "))))
