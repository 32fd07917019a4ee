"""Calls a user's kernel so that its faults show: in guarded memory, and with no help from luck or timing.

A finding's folder has a copy of this file, so it uses PyTorch and nothing else.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The options of a call, and their values.
AUTOTUNE, TUNING = "autotune", "while tuning"  # any other value begins with a configuration's number
CALL, SECOND, FIRST = "call", "the second of two", "the first of two"
STREAM, BUSY, SIDE = "stream", "busy", "not the default one"
PADDING, LARGE = "padding", "large numbers"  # otherwise NaN, which a maximum ignores

_BEFORE, _AFTER = 1 << 12, 1 << 16  # guarded bytes round a tensor
_MOST_GUARDED = 64  # allocations of one call
_GIANT = 1 << 26  # elements of a tensor that is not copied
_DELAY = 60_000_000  # GPU cycles: far longer than it takes to queue a call
_ALLOCATES = re.compile(r"(new_)?(empty|zeros|ones|full)|clone$|_to_copy$")
_SKIPPED_BY_TUNER = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


class OtherResults(RuntimeError):
    """The kernel returns more or fewer tensors than its reference."""


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _fill(target: torch.Tensor, values: torch.Tensor) -> None:
    """Copy values, also into a tensor that is expanded."""
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target.detach()[once].copy_(values.detach()[once])


def _other(value: Any) -> Any:
    """Another argument of the same kind."""
    if not torch.is_tensor(value):
        return value
    other = value.detach().clone()
    if value.is_floating_point():
        other = (other.float().flip(-1) / 2).to(value.dtype)
    return other.requires_grad_(value.requires_grad)


def _settled(result: torch.Tensor) -> torch.Tensor:
    """What a result's memory holds now. A subclass could put off its work until it is compared."""
    if type(result) is torch.Tensor:
        return result
    with torch._C.DisableTorchFunctionSubclass():
        if type(result).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            return torch.Tensor.as_subclass(result, torch.Tensor)
        return torch.empty(result.shape, dtype=result.dtype, device=result.device)


class _Guarded:
    """An unwritten tensor like another, in a block whose every byte is `byte`."""

    def __init__(self, like: torch.Tensor, byte: int) -> None:
        size, offset = like.element_size(), int(like.storage_offset())
        last = offset + sum(max(extent - 1, 0) * step for extent, step in zip(like.shape, like.stride()))
        self._byte, self._end = byte, _BEFORE + (last + 1) * size
        whole = max(self._end, _BEFORE + like.numel() * size) + _AFTER  # a kernel may ignore a stride of 0
        self._block = torch.full((whole,), byte, dtype=torch.uint8, device=like.device)
        self._own = (
            (*like.shape, size),
            (*(step * size for step in like.stride()), 1),
            _BEFORE + offset * size,
        )
        storage = self._block.untyped_storage()[_BEFORE : self._end]
        self.tensor = like.new_empty(0).set_(storage, offset, like.shape, like.stride())
        self.address = self.tensor.data_ptr()

    def poisoned(self) -> torch.Tensor:
        """The tensor, full of NaN, so that an element which is never written shows."""
        self._block.as_strided(*self._own).fill_(0xFF)
        return self.tensor

    def is_overrun(self) -> bool:
        changed = self._block != self._byte
        changed.as_strided(*self._own).fill_(False)
        return bool(changed.view(torch.uint8).max())


class _Allocations(TorchDispatchMode):
    """Puts the tensors that a kernel allocates into guarded blocks."""

    supports_higher_order_operators = True

    def __init__(self, byte: int) -> None:
        super().__init__()
        self.blocks: list[_Guarded] = []
        self._byte = byte
        self._dispatch = torch.compiler.disable(self._run) if "torch._dynamo" in sys.modules else self._run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would run eagerly under this mode

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace not in ("aten", "prims") and hasattr(func, "redispatch"):
            kinds = {arg.device.type.upper() for arg in args if type(arg) is torch.Tensor}
            if kinds in ({"CPU"}, {"CUDA"}):
                with self:  # a custom operator allocates inside
                    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, kinds.pop()))
                    return func.redispatch(keys, *args, **kwargs)
        result, name = func(*args, **kwargs), getattr(func, "_opname", "")
        if not _ALLOCATES.match(name) or "out" in kwargs or not self._can_guard(result):
            return result
        # Not the inputs' byte, or copying past the end of one tensor into another would change nothing.
        self.blocks.append(block := _Guarded(result, self._byte - 1))
        return block.poisoned() if "empty" in name else block.tensor.copy_(result)

    def _can_guard(self, result: Any) -> bool:
        if type(result) is not torch.Tensor or result.layout != torch.strided or result.is_quantized:
            return False
        capturing = result.is_cuda and torch.cuda.is_current_stream_capturing()
        usable = result.is_cuda or (
            result.is_cpu and not (torch.cuda.is_initialized() and result.is_pinned())
        )
        return usable and not capturing and 0 < result.numel() < _GIANT and len(self.blocks) < _MOST_GUARDED


class _Chosen(dict):  # type: ignore[type-arg]
    """An autotuner's cache that has one configuration for every key."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: object) -> Any:
        return self._config


def _run_once(call: Callable[[], object], **_: Any) -> list[float]:
    call()
    return [1.0, 1.0, 1.0]


@contextlib.contextmanager
def _other_streams_held() -> Iterator[None]:
    """Make every other CUDA stream late, so that a result which nobody waits for is not there yet."""
    own, switch, wait = torch.cuda.current_stream(), torch.cuda.set_stream, torch.cuda.Stream.wait_event
    turns = iter(range(8))  # together they must end before the caller's stream does

    def hold(stream: Any) -> None:
        if stream is not None and stream.cuda_stream != own.cuda_stream and next(turns, None) is not None:
            before = torch.cuda.current_stream()
            switch(stream)
            torch.cuda._sleep(_DELAY // 16)
            switch(before)

    def then_held(function: Callable[..., None]) -> Callable[..., None]:
        def call(stream: Any, *args: Any, **kwargs: Any) -> None:
            function(stream, *args, **kwargs)
            hold(stream)

        return call

    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(torch.cuda, "set_stream", then_held(switch)))
        stack.enter_context(_replaced(torch.cuda.Stream, "wait_event", then_held(wait)))
        yield


class Harness:
    """Call it as the kernel, with arguments by name, inside a function that `checked` has wrapped."""

    def __init__(self, kernel: Callable[..., Sequence[torch.Tensor]], results: int) -> None:
        self._kernel, self._results = kernel, results
        self._options: Mapping[str, str] = {}
        self.overrun: list[int] = []  # of the last call: places among inputs and then results, or else -1
        self.configs: list[str] = []  # of the Triton autotuner that has the most
        self.interpreted = False  # whether Triton's interpreter has run a part of it

    def __call__(self, /, **values: Any) -> list[torch.Tensor]:
        results = list(map(_settled, self._kernel(**values)))
        if len(results) != self._results:
            raise OtherResults(f"it returns {len(results)} tensor(s), and the reference {self._results}")
        if self._options.get(CALL) == FIRST:  # the second must spoil neither its results nor its backward
            with contextlib.suppress(Exception):
                self._kernel(**{name: _other(value) for name, value in values.items()})
        return results

    def checked(self, model: Callable[..., Any], options: Mapping[str, str]) -> Callable[..., Any]:
        """`model` on guarded copies of its tensors. What it writes to those is copied back."""

        def run(*given: torch.Tensor) -> Sequence[torch.Tensor]:
            self._options, self.overrun = options, []
            with contextlib.ExitStack() as stack:
                self._patch_triton(stack)
                if given[0].is_cuda:
                    stack.enter_context(torch.cuda.device(given[0].device))
                if any(tensor.numel() >= _GIANT for tensor in given):
                    return list(model(*given))
                if given[0].is_cuda and options.get(STREAM) == SIDE:
                    torch.cuda.synchronize()
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream(priority=-1)))
                return self._guarded(model, given)

        return run

    def _guarded(self, model: Callable[..., Any], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        options, on_cuda = self._options, given[0].is_cuda
        byte, delayed = 0x7B if options.get(PADDING) == LARGE else 0xFF, on_cuda and STREAM in options
        blocks = [_Guarded(tensor, byte) for tensor in given] if on_cuda or given[0].is_cpu else []
        plain = [block.tensor for block in blocks] or [tensor.detach().clone() for tensor in given]
        inputs = [own.detach().requires_grad_(each.requires_grad) for own, each in zip(plain, given)]
        earlier: Sequence[torch.Tensor] = ()
        if delayed or options.get(CALL) == SECOND:  # the first also compiles, which would outlast a delay
            for own, each in zip(plain, given):
                _fill(own, _other(each))
            with contextlib.suppress(Exception), _Allocations(byte):
                earlier = model(*inputs)
        if delayed:  # a stream that does not wait for this one finds the old values
            torch.cuda.synchronize()
            junk = [each.new_full((each.nbytes,), 0xFF, dtype=torch.uint8) for each in [*earlier] * 3]
            del junk  # the results get these blocks, and so cannot be right before they are written
            torch.cuda._sleep(_DELAY)
        for own, each in zip(plain, given):
            _fill(own, each)
        allocations = _Allocations(byte)
        with _other_streams_held() if delayed else allocations:
            returned = model(*inputs)
        results = [result.detach().clone() for result in returned]  # as the caller's next operator sees them
        for own, each in zip(plain, given):
            _fill(each, own)
        if on_cuda:
            torch.cuda.synchronize()
        addresses = [tensor.data_ptr() for tensor in (*plain, *returned)]
        overrun = (block.address for block in (*blocks, *allocations.blocks) if block.is_overrun())
        self.overrun = [addresses.index(address) if address in addresses else -1 for address in overrun]
        return results

    def _patch_triton(self, stack: contextlib.ExitStack) -> None:
        if tuning := sys.modules.get("triton.runtime.autotuner"):
            tuned = tuning.Autotuner.run

            def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
                return self._autotuned(tuner, lambda: tuned(tuner, *args, **kwargs), args, kwargs)

            stack.enter_context(_replaced(tuning.Autotuner, "run", run))
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            launch = interpreter.GridExecutor.__call__

            def noted(*args: Any, **kwargs: Any) -> Any:
                self.interpreted = True
                return launch(*args, **kwargs)

            stack.enter_context(_replaced(interpreter.GridExecutor, "__call__", noted))

    def _autotuned(self, tuner: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Run the configuration that was asked for, and not the fastest. Nothing is timed."""
        configs, choice = list(tuner.configs), self._options.get(AUTOTUNE, "0")
        if len(configs) < 2:
            return run()
        if len(configs) > len(self.configs):
            self.configs = [", ".join(f"{k}={v}" for k, v in each.all_kwargs().items()) for each in configs]
        tuner.nargs = dict(zip(tuner.arg_names, args))
        allowed = list(tuner.prune_configs(kwargs))
        if choice == TUNING and len(allowed) > 1:  # each runs on the real arguments, as on a first call
            tuner.cache, tuner.cache_results, tuner.do_bench = {}, False, _run_once
            with _replaced(tuner, "configs", allowed[:2]):
                return run()
        number = 0 if choice == TUNING else int(choice.partition(" ")[0])
        wanted = configs[number % len(configs)]
        first = allowed.index(wanted) if wanted in allowed else number % len(allowed)
        *others, last = allowed[first:] + allowed[:first]
        for config in others:
            tuner.cache = _Chosen(config)
            try:
                return run()
            except Exception as error:
                if type(error).__name__ not in _SKIPPED_BY_TUNER:
                    raise
        tuner.cache = _Chosen(last)
        return run()
