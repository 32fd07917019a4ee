"""Run-time workarounds for faulty PyTorch kernels. This package imports only PyTorch and `packaging`."""

from . import remedies
from ._catalogue import CATALOGUE
from ._guard import Guard
from ._registry import Status, install, remove, status

__all__ = ["CATALOGUE", "Guard", "Status", "install", "remedies", "remove", "status"]
