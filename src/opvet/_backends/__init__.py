"""Backends, each in a process of its own."""

from .process import Description, Died, Hung, Worker
from .registry import BackendSpec, backend_names, install_hint

__all__ = ["BackendSpec", "Description", "Died", "Hung", "Worker", "backend_names", "install_hint"]
