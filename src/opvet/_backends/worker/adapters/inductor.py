"""`torch.compile` with Inductor."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import logging
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import torch as eager

# isort: split
import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from .. import torch_settings
from ..contract import Facts, StatedPrecision, Switch
from . import inductor_cache

_KEPT = 256  # compiled functions; the layers of a model repeat
_TAGS_CACHES = hasattr(getattr(torch.compiler, "config", None), "cache_key_tag")
_BREAKS = ("torch.autograd.grad(", ".requires_grad_()")  # a graph may break at these: they are no kernels
# `torch.compile` leaves `nn.LSTM` and its like to eager mode. Compiled, they are unrolled for minutes.
_RECURRENT_OPS = ("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu")
_RECURRENT = re.compile(rf"torch\.ops\.({'|'.join(_RECURRENT_OPS)})\.\w+\(")
_SWITCHES = (
    "pattern_matcher=False",
    "layout_optimization=False",
    "inplace_buffers=False",
    "allow_buffer_reuse=False",
    "max_fusion_size=1",
    "split_reductions=False",
    "constant_and_index_propagation=False",
    "joint_graph_constant_folding=False",
    "emulate_precision_casts=True",
)


def _inductor_options(options: Mapping[str, str]) -> dict[str, Any]:
    own = {key: text for key, text in options.items() if not torch_settings.knows(key)}
    for key in own:
        if torch_settings.owner_of(torch._inductor.config, key) is None:
            raise ValueError(f"Inductor has no setting {key!r}. `torch._inductor.list_options()` lists them.")
    return {key: torch_settings.parse(text) for key, text in own.items()}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    # Older releases lack some.
    names = ("TorchDynamoException", "ShortenTraceback", "FailOnRecompileLimitHit")
    errors = tuple(filter(None, map(vars(torch._dynamo.exc).get, names)))
    try:
        yield
    except errors as error:
        raise NotImplementedError(f"it does not compile: {error}") from error


class Backend(eager.Backend):
    calls_kernels = False

    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        super().__init__(device, options)
        if self.device.type == "cpu":
            from torch._inductor.cpp_builder import get_cpp_compiler

            try:
                get_cpp_compiler()
            except Exception:
                raise RuntimeError(
                    "Inductor needs a C++ compiler. Install g++ or clang++, or set CXX."
                ) from None
        # These caches are keyed by the graph alone, so they would carry code across a preload's patches.
        self._caches = torch._inductor.config.fx_graph_cache, torch._functorch.config.enable_autograd_cache
        self._tag = ""  # of the cache entries of the model that is kept for later calls
        torch._inductor.config.fx_graph_cache = False
        torch._functorch.config.enable_autograd_cache = False
        torch._inductor.config.compile_threads = 1
        torch._dynamo.config.suppress_errors = False
        # The layers of a user's model share their code, and past this limit the rest would run eagerly.
        torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit
        for name in ("torch._dynamo", "torch._inductor"):
            logging.getLogger(name).setLevel(logging.ERROR)
        if self.device.type == "cpu":
            inductor_cache.use_kept_builds()
        self._functions: OrderedDict[str, Callable[..., Sequence[Any]]] = OrderedDict()
        self._code: list[str] = []
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def settings(self, options: Mapping[str, str]) -> Iterator[None]:
        shared = {key: text for key, text in options.items() if torch_settings.knows(key)}
        with torch_settings.applied(shared), torch._inductor.config.patch(_inductor_options(options)):
            yield

    def describe(self) -> Facts:
        facts = super().describe()
        texts = (*_SWITCHES, "cpp.simdlen=1") if self.device.type == "cpu" else _SWITCHES
        pairs = [text.split("=") for text in texts]
        own: list[Switch] = [
            {"options": {key: text}}
            for key, text in pairs
            if torch_settings.owner_of(torch._inductor.config, key)
        ]
        return {**facts, "fuses": True, "pack": 16, "patience": 300, "switches": [*own, *facts["switches"]]}

    def precision(self, loaded: eager.Loaded) -> StatedPrecision:
        """Triton's library of functions is built to flush subnormal numbers."""
        return {**loaded.precision, "flushes_subnormals": self.device.type != "cpu"}

    def prepare(self, model: Any) -> Any:
        return torch.compile(model)

    def define(self, source: str) -> Callable[..., Sequence[Any]]:
        function: Any = super().define(_RECURRENT.sub(lambda call: f"eagerly({call[0][:-1]}, ", source))
        function.__globals__["eagerly"] = _eagerly
        return function  # type: ignore[no-any-return]

    def call(self, loaded: eager.Loaded, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        """A later call may go wrong by a hit in the graph caches, so a kept model has them, to itself."""
        if "keep" not in loaded.case or not _TAGS_CACHES:
            return self._call(loaded, tensors)
        self._tag = self._tag if loaded.compiled else os.urandom(8).hex()
        graphs = {} if "fx_graph_cache" in loaded.options else {"fx_graph_cache": self._caches[0]}
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.config.patch(cache_key_tag=self._tag))  # type: ignore[attr-defined]
            stack.enter_context(torch._inductor.config.patch(graphs))
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=self._caches[1]))
            return self._call(loaded, tensors)

    def _call(self, loaded: eager.Loaded, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        case, arguments = loaded.case, [*tensors, *loaded.numbers]
        forms = [(t.dtype, t.shape, t.stride(), t.storage_offset(), t.requires_grad) for t in tensors]
        dynamic = [entry.get("dynamic", ()) for entry in case["inputs"]]
        static = [case["backward"] and entry.get("constant") for entry in case["inputs"]]
        key = repr((case.get("source"), forms, dynamic, static, loaded.options))
        # As a module's weights are. That decides what backward saves, and what it computes again.
        for tensor in itertools.compress(tensors, static):
            torch._dynamo.mark_static_address(tensor, guard=False)
        for tensor, axes in zip(tensors, dynamic):
            for axis in axes:
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
        if loaded.compiled:  # this is a later call, or it is being timed
            with _compiling():
                return loaded.function(*arguments)
        alone = "keep" not in case  # what a function has been called on before decides how it is compiled
        if key in self._functions and alone and not case["want_kernel"]:
            with _compiling():
                return self._functions[key](*tensors)
        if len(self._functions) >= _KEPT or case["want_kernel"] or "file" in case or not alone:
            self._functions.clear()
            torch._dynamo.reset()
        function = loaded.function if "file" in case else self._compile(loaded)
        graphs, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
        with _compiling():
            if case["want_kernel"]:
                results, self._code = run_and_get_code(function, *arguments)
            else:
                results = function(*arguments)
        recurrent = sum(op in _RECURRENT_OPS for op in case["ops"])
        if counters["stats"]["unique_graphs"] == graphs and not recurrent:
            raise NotImplementedError("Dynamo ran it eagerly")
        if "file" not in case:
            meant = recurrent + sum(map(case["source"].count, _BREAKS))
            if sum(counters["graph_break"].values()) - breaks > meant:
                raise NotImplementedError("Dynamo ran a part of it eagerly")
            self._functions.update({key: function} if alone else {})
        loaded.function, loaded.compiled = function, True
        return list(results)

    def _compile(self, loaded: eager.Loaded) -> Callable[..., Sequence[Any]]:
        # Dynamo keeps its cache, its recompile limit and its guesses at dynamic shapes by code object.
        function: Any = loaded.function
        name, source = f"<case {next(self._numbers)}>", loaded.case["source"]
        function.__code__ = function.__code__.replace(co_filename=name)
        # PyTorch 2.11 calls any function whose source it cannot find through one shared code object.
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        varies = "keep" in loaded.case or any("dynamic" in entry for entry in loaded.case["inputs"])
        dynamic = None if varies else False
        # `autograd.grad` breaks the graph; the backward that it runs is compiled all the same.
        whole = not (loaded.case["backward"] or _RECURRENT.search(source))
        return torch.compile(function, fullgraph=whole, dynamic=dynamic)

    def kernel(self, loaded: eager.Loaded) -> dict[str, str]:
        return {
            f"inductor_{place}.txt" if place else "inductor.txt": code
            for place, code in enumerate(self._code)
        }

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        own = _inductor_options(options)
        lines = super().script(options)
        fresh = "cache_key_tag = os.urandom(8).hex()" if _TAGS_CACHES else "force_disable_caches = True"
        lines["imports"] += f"\ntorch.compiler.config.{fresh}  # so that nothing comes from an earlier run"
        return {**lines, "run": f"torch.compile(model, options={own!r})" if own else "torch.compile(model)"}
