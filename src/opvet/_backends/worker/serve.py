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
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import ModuleType
from typing import IO, Any

import numpy as np

from . import fork_server, memory, shared_weights, wire
from .adapters import prepare
from .contract import Converted, StatedPrecision
from .held import Held
from .messages import BatchRequest, OtherWeights, ReachRequest, Reply, ReplyStatus, RunRequest, StartRequest

_PYTHON_BUGS = (AttributeError, ImportError, KeyError, NameError, StopIteration, TypeError)
_EXHAUSTED = (errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MOST_TEXT = 2000  # characters of an error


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
    """Import a `--preload`, which is an absolute path or the name of a module."""
    return _import_file(preload) if os.path.isabs(preload) else importlib.import_module(preload)


def _importable(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def _describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip()[:_MOST_TEXT]


def _is_loss(error: Exception) -> bool:
    """Whether the device is gone. A broken pipe is more likely a compiler that one case has killed."""
    return isinstance(error, ConnectionError) and not isinstance(error, BrokenPipeError)


def _is_ours(error: Exception, adapter: type) -> bool:
    """Whether the worker, the adapter or the machine failed, and not the runtime."""
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        return True
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_tb(error.__traceback__)]
    raiser = [name for name in modules if name.partition(".")[0] != "numpy"][-1]
    if raiser.startswith(f"{__package__}."):  # ours raise a runtime's errors as RuntimeError
        return isinstance(
            error, (*_PYTHON_BUGS, ValueError, IndexError, ArithmeticError, AssertionError, OSError)
        )
    return raiser == adapter.__module__ and isinstance(error, _PYTHON_BUGS)


def _patched_functions() -> str:
    from . import torch_patches

    return " ".join(sorted(torch_patches.patched()))


class Server:
    """Holds the adapter, and turns what it returns or raises into replies."""

    def __init__(self) -> None:
        self.adapter: Any = None  # a `contract.Adapter`, with any of the optional methods
        self.options: Mapping[str, str] = {}
        self.held: Held | None = None

    def replies(self, request: StartRequest | RunRequest | BatchRequest | ReachRequest) -> Iterator[Reply]:
        if request["do"] == "start":
            yield self.start(request)
            return
        if request["do"] == "reach":
            yield Reply(
                ReplyStatus.RAN if shared_weights.is_reachable(request["file"]) else ReplyStatus.DECLINED
            )
            return
        for each in request["requests"] if request["do"] == "batch" else [request]:
            yield (reply := self.run(each))
            if reply.ends_batch:
                return

    def start(self, request: StartRequest) -> Reply:
        gc.disable()  # imports make little garbage: see `benchmarks/tuning.py`
        self.options = request["options"]
        if step := prepare.STEPS.get(request["adapter"]):
            step(request["device"], self.options)
        with fork_server.watching_import(request) as watch:
            return self._started(request, watch)

    def _started(self, request: StartRequest, watch: fork_server.ImportWatch) -> Reply:
        source = request["adapter"]
        for preload in request["preloads"]:
            try:
                import_preload(preload)
            except (Exception, SystemExit) as error:
                return Reply(ReplyStatus.PRELOAD_FAILED, _describe_error(error), preload=preload)
        try:
            built_in = source.startswith(".")
            module = importlib.import_module(source, __package__) if built_in else _import_file(source)
            self.adapter = module.Backend(request["device"], self.options)
            facts = {**self.adapter.describe(), "script": self.adapter.script(self.options)}
            if facts.get("dialect") == "aten" and "torch" in sys.modules:
                facts["script"] = {**facts["script"], "patched": _patched_functions()}
            facts["reuses"] = hasattr(self.adapter, "feed")
            facts["forks"] = watch.is_plain
        except ModuleNotFoundError as error:
            return Reply(ReplyStatus.NOT_INSTALLED, str(error))
        except Exception as error:
            return Reply(ReplyStatus.FAILED, str(error) or type(error).__name__)
        if facts.get("dialect") == "onnx":
            memory.keep_freed_blocks()
        gc.freeze()  # or each full collection would walk all that the runtime has imported
        gc.enable()
        host = {"os": platform.platform(), "python": platform.python_version(), "numpy": np.__version__}
        facts["environment"] = {**host, **facts.get("environment", {})}
        return Reply(ReplyStatus.STARTED, description=facts)

    def run(self, request: RunRequest) -> Reply:
        adapter = self.adapter
        poison, want_kernel = request.get("poison", memory.POISON), request.get("want_kernel", False)
        case = {"sizes": (), **request["case"], "poison": poison, "want_kernel": want_kernel}
        case = shared_weights.resolved(case) if "files" in case else case
        watched = [] if hasattr(adapter, "damage") else [(n, a, a.tobytes()) for n, a in case["inputs"]]
        try:
            held = self._load(case, {**self.options, **request.get("options", {})})
        except Exception as error:
            if _is_loss(error):
                return Reply(ReplyStatus.LOST, str(error)[:_MOST_TEXT])
            plain = str(error)[:_MOST_TEXT] if isinstance(error, NotImplementedError) else ""
            if isinstance(error, OtherWeights):
                return Reply(ReplyStatus.DECLINED, plain, retryable=True)
            left_out = getattr(error, "left_out", None) or ()
            return Reply(ReplyStatus.DECLINED, plain or _describe_error(error), left_out=left_out)
        loaded = held.loaded
        memory.poison(poison, case["sizes"])
        try:
            results, seconds = self._timed(loaded)
        except Exception as error:
            return self._after_error(error, loaded, want_kernel)
        finally:
            memory.stop_poisoning()
        for _ in range(request.get("repeats", 0)):  # these runs are warm, and do not pay for the poison
            seconds = min(seconds, self._timed(loaded)[1])
        changed = (["input changed", name] for name, array, before in watched if array.tobytes() != before)
        overwrote = held.overwrote() and not case.get("overwrites")
        if case.get("keep"):
            held.hand_out(adapter, results)
        return Reply(
            ReplyStatus.RAN,
            results=results,
            overwrote=overwrote,
            seconds=seconds,
            damage=self._optional("damage", loaded) or next(changed, ()),
            overlaps=self._optional("overlaps", loaded) or (),
            left_out=self._optional("left_out", loaded) or (),
            precision=self._optional("precision", loaded) or StatedPrecision(),
            kernel=(want_kernel and self._optional("kernel", loaded)) or {},
            converted=(want_kernel and self._optional("converted", loaded)) or Converted(),
        )

    def _load(self, case: Mapping[str, Any], options: Mapping[str, str]) -> Held:
        held = self.held if case.get("reuse") else None
        if "keep" in case:
            self.held = None  # which frees its memory before another model is loaded
        if held is None or not held.takes(self.adapter, case):
            held = Held(case, self.adapter.load(case, options))
        if case.get("keep"):
            self.held = held
        return held

    def _timed(self, loaded: Any) -> tuple[list[np.ndarray], float]:
        started = time.perf_counter()
        return list(self.adapter.run(loaded)), time.perf_counter() - started

    def _optional(self, method: str, loaded: Any) -> Any:
        return getattr(self.adapter, method)(loaded) if hasattr(self.adapter, method) else None

    def _after_error(self, error: Exception, loaded: Any, want_kernel: bool) -> Reply:
        """The reply to a case on which `Adapter.run` raised."""
        if isinstance(error, (NotImplementedError, MemoryError)):
            return Reply(
                ReplyStatus.DECLINED, str(error)[:_MOST_TEXT] or type(error).__name__, while_running=True
            )
        if _is_loss(error):
            return Reply(ReplyStatus.LOST, str(error)[:_MOST_TEXT])
        if _is_ours(error, type(self.adapter)):
            return Reply(ReplyStatus.FAILED, _describe_error(error))
        reply = Reply(ReplyStatus.THREW, _describe_error(error))
        with contextlib.suppress(Exception):  # after a device error the adapter may fail too
            reply = replace(reply, precision=self._optional("precision", loaded) or StatedPrecision())
            if want_kernel:
                reply = replace(reply, converted=self._optional("converted", loaded) or Converted())
        return reply


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Answer requests until opvet closes either stream."""
    wire.open_with(replies)
    server = Server()
    while True:
        try:
            request = wire.receive(requests)
        except EOFError:
            return
        try:
            for reply in server.replies(request):
                wire.send(replies, vars(reply))
        except BrokenPipeError:
            return
        except Exception as error:
            wire.send(replies, vars(Reply(ReplyStatus.FAILED, _describe_error(error))))
