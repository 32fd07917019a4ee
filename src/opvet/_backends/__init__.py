"""Backends, each in a process of its own."""

from .description import Description
from .process import Died, Hung, Worker
from .registry import BackendSpec, backend_names, install_hint
from .worker.messages import Reply, Status

__all__ = [
    "BackendSpec",
    "Description",
    "Died",
    "Hung",
    "Reply",
    "Status",
    "Worker",
    "backend_names",
    "install_hint",
]
