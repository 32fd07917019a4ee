"""Records a Python function that calls PyTorch as a Program. It runs the function, and exports nothing."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .. import isolation
from .recorder import Recorder, Recording, autograd
from .recorder_backward import Gradients
from .recorder_flex import FlexAttention


def record(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    names: Sequence[tuple[str, torch.Tensor]] = (),
    scope: Callable[[], str] = str,
    private: bool = False,
    leaves: bool = False,
    line: Callable[[], str] = str,
) -> Recording:
    """Call `function` on the CPU. The tensors that it changes get their values back afterwards.

    Tensors among the arguments are the Program's inputs, and all others that it meets its constants.
    `scope` names the module that is running, and `line` its line of code. With `leaves`, the nodes are
    the kernels that the CPU runs, backward ones included, not the calls above them.
    """
    isolation.probe_during_run(
        partial(record, function, args, kwargs, names=names, scope=scope, private=private, leaves=leaves)
    )
    kwargs = dict(kwargs or {})
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    recorder = Recorder(given, names, scope, private, leaves, line)
    try:
        with contextlib.ExitStack() as stack:
            if not leaves:
                stack.enter_context(autograd(False))
                stack.enter_context(Gradients(recorder))
                stack.enter_context(FlexAttention(recorder))
            # A compiled part of the model is recorded as it is written. Flex attention compiles itself.
            if {"torch._dynamo", "torch.nn.attention.flex_attention"} & sys.modules.keys():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(recorder)
            result = function(*args, **kwargs)
        return recorder.finish([leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)])
    except Exception as error:
        isolation.note_error(error)
        raise
    finally:
        recorder.restore()
