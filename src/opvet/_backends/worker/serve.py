"""The worker's loop: one reply for each request."""

from __future__ import annotations

import contextlib
import errno
import gc
import importlib
import importlib.util
import os
import platform
import sys
import time
import traceback
from collections.abc import Mapping
from types import ModuleType
from typing import IO, Any

import numpy as np

from . import memory, wire
from .adapters import prepare

_SLIPS = (AttributeError, ImportError, KeyError, NameError, StopIteration, TypeError)  # of Python code
_EXHAUSTED = (errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def _import_file(path: str) -> ModuleType:
    stem = os.path.splitext(os.path.basename(path))[0]
    name = stem if stem.isidentifier() and not _importable(stem) else f"_opvet_loaded_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("its name does not end in .py, in lower case")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(path))
    spec.loader.exec_module(module)
    return module


def import_preload(preload: str) -> ModuleType:
    return _import_file(preload) if os.path.isabs(preload) else importlib.import_module(preload)


def _importable(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def _describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip()[:2000]


def _is_loss(error: Exception) -> bool:
    """A broken pipe is more likely a compiler that one case has killed than a device that is gone."""
    return isinstance(error, ConnectionError) and not isinstance(error, BrokenPipeError)


def _is_ours(error: Exception, adapter: type) -> bool:
    """Whether the worker, the adapter or the machine failed, and not the runtime."""
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        return True
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_tb(error.__traceback__)]
    raiser = [name for name in modules if name.partition(".")[0] != "numpy"][-1]
    if raiser.startswith(f"{__package__}."):  # which reports the runtime's errors as RuntimeError
        return isinstance(error, (*_SLIPS, ValueError, IndexError, ArithmeticError, AssertionError, OSError))
    return raiser == adapter.__module__ and isinstance(error, _SLIPS)


class Server:
    def __init__(self) -> None:
        self.adapter: Any = None
        self.options: dict[str, str] = {}

    def start(self, request: Mapping[str, Any]) -> dict[str, Any]:
        gc.disable()  # imports make little garbage, and collecting takes a quarter of their time
        if step := prepare.STEPS.get(request["adapter"]):
            step(request["device"], request["options"])
        for preload in request["preloads"]:
            try:
                import_preload(preload)
            except (Exception, SystemExit) as error:
                return {"error": _describe_error(error), "preload": preload}
        self.options = request["options"]
        source = request["adapter"]
        try:
            built_in = source.startswith(".")
            module = importlib.import_module(source, __package__) if built_in else _import_file(source)
            self.adapter = module.Backend(request["device"], self.options)
            facts = {**self.adapter.describe(), "script": self.adapter.script(self.options)}
        except ModuleNotFoundError as error:
            return {"error": str(error), "missing": error.name}
        except Exception as error:
            return {"error": str(error) or type(error).__name__}
        if facts.get("dialect") == "onnx":
            memory.keep_freed_blocks()
        gc.freeze()  # or each full collection would walk all that the runtime has imported
        gc.enable()
        host = {"os": platform.platform(), "python": platform.python_version(), "numpy": np.__version__}
        return {**facts, "environment": {**host, **facts.get("environment", {})}}

    def run(self, request: Mapping[str, Any]) -> dict[str, Any]:
        adapter, case = self.adapter, request["case"]
        options = {**self.options, **request.get("options", {})}
        case["poison"] = request.get("poison", memory.POISON)
        case["want_kernel"] = request.get("want_kernel", False)
        watched = [] if hasattr(adapter, "damage") else [(n, a, a.tobytes()) for n, a in case["inputs"]]
        try:
            loaded = adapter.load(case, options)
        except Exception as error:
            if _is_loss(error):
                return {"lost": str(error)[:2000]}
            plain = str(error)[:2000] if isinstance(error, NotImplementedError) else ""
            return {"declined": plain or _describe_error(error), "left_out": getattr(error, "left_out", ())}
        memory.poison(case["poison"], case.get("sizes", ()))
        started = time.perf_counter()
        try:
            results = list(adapter.run(loaded))
        except (NotImplementedError, MemoryError) as error:
            return {"declined": str(error)[:2000] or type(error).__name__}
        except Exception as error:
            if _is_loss(error):
                return {"lost": str(error)[:2000]}
            if _is_ours(error, type(adapter)):
                return {"failed": _describe_error(error)}
            thrown = {"threw": _describe_error(error)}
            with contextlib.suppress(Exception):  # the adapter states none, or is past asking
                return {**thrown, "precision": adapter.precision(loaded)}
            return thrown
        finally:
            memory.stop_poisoning()
        reply: dict[str, Any] = {"results": results, "seconds": time.perf_counter() - started}
        for _ in range(request.get("repeats", 0)):  # for a latency: warm, and without the poison's cost
            started = time.perf_counter()
            adapter.run(loaded)
            reply["seconds"] = min(reply["seconds"], time.perf_counter() - started)
        if hasattr(adapter, "damage"):
            reply["damage"] = adapter.damage(loaded)
        for name, array, before in watched:
            if array.tobytes() != before:
                reply["damage"] = ["input changed", name]
        if hasattr(adapter, "left_out"):
            reply["left_out"] = adapter.left_out(loaded)
        if hasattr(adapter, "precision"):
            reply["precision"] = adapter.precision(loaded)
        if case["want_kernel"] and hasattr(adapter, "kernel"):
            reply["kernel"] = adapter.kernel(loaded)
        return reply


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    wire.open_with(replies)
    server = Server()
    handlers = {"start": server.start, "run": server.run}
    while True:
        try:
            request = wire.receive(requests)
        except EOFError:
            return
        try:
            for each in request["requests"] if request["do"] == "each" else [request]:
                reply = handlers[each["do"]](each)
                wire.send(replies, reply)
                if not reply.keys() & {
                    "results",
                    "declined",
                }:  # the process may be spoilt, which is for opvet to say
                    break
        except BrokenPipeError:
            return
        except Exception as error:
            wire.send(replies, {"failed": _describe_error(error)})
