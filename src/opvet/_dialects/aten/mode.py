"""The base of opvet's dispatch modes."""

from __future__ import annotations

from torch.utils._python_dispatch import TorchDispatchMode


class Mode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo. `benchmarks/tuning.py` measures what that saves."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
