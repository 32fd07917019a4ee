"""Keeping our own frames from `torch.compile`. The recorder uses it too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """Inside `torch.compile` every new Python frame is offered to the compiler, a kernel's too."""
    frames: Any = torch._C._dynamo.eval_frame
    for function in functions:
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(function.__code__)
