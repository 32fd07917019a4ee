"""Backends, each in a process of its own."""

from .channel import Died, Hung
from .description import Description
from .process import Worker
from .registry import BackendSpec, backend_names, install_hint
from .worker.messages import Reply, ReplyStatus

__all__ = [
    "BackendSpec",
    "Description",
    "Died",
    "Hung",
    "Reply",
    "ReplyStatus",
    "Worker",
    "backend_names",
    "install_hint",
]
