"""Keeping opvet's own Python frames away from `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """Tell Dynamo to skip these functions. It would otherwise try to compile a Python kernel too."""
    frames: Any = torch._C._dynamo.eval_frame
    for function in functions:
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(function.__code__)
