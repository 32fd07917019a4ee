"""What a guard costs calls that it leaves alone, beside the least that any Python hook costs.

    python -m benchmarks.guard_overhead [DEVICE]

"bare" is the stock kernel called through the dispatcher's Python interface, with no Python code in between.
"a mode" is a TorchDispatchMode that does nothing.
Each figure is the least of many short runs in CPU time, taken in turn so that load falls on all alike.
Exits 1 if a miss costs over 8 µs more, or if installing runs a kernel.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from opvet import guard

ROUNDS, CALLS, LIMIT = 100, 60, 8.0
DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
TRIGGERS = {
    "aten.mm": lambda mat2: mat2.shape[-1] >= 65537,
    "aten.convolution": lambda weight, padding: weight.shape[0] >= 65537 or len(set(padding)) > 1,
    "aten.mul.Tensor": lambda self, other: len({x.dtype for x in (self, other) if hasattr(x, "dtype")}) > 1,
}
GUARDS = [guard.Guard(op, op, DEVICE, when, guard.remedies.split) for op, when in TRIGGERS.items()]


class Idle(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    guard.install(*GUARDS)
    yield
    guard.remove()


@contextlib.contextmanager
def bare() -> Iterator[None]:
    key = DEVICE.upper()
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in (torch.ops.aten.mm.default, torch.ops.aten.convolution.default):
            library.impl(op, torch.library.get_kernel(op, key).call_boxed, key, with_keyset=True)
        yield


def microseconds(call: Callable[[], object]) -> float:
    started = time.thread_time()
    for _ in range(CALLS):
        call()
    return (time.thread_time() - started) / CALLS * 1e6


def main() -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, guarded():
        pass
    print(f"PyTorch {torch.__version__} on {DEVICE}; installing ran {len(profile.events())} operators")
    matrix, image = torch.ones(4, 4, device=DEVICE), torch.ones(1, 1, 4, 4, device=DEVICE)
    filters = torch.ones(2, 1, 3, 3, device=DEVICE)
    calls = {
        "mm, guarded": lambda: matrix @ matrix,
        "conv2d, guarded": lambda: F.conv2d(image, filters),
        "x * y, guarded": lambda: matrix * matrix,
        "x * 2.0, guarded": lambda: matrix * 2.0,
        "x + y, unguarded": lambda: matrix + matrix,
    }
    worst = 0.0
    print(f"{'µs a call':18} {'plain':>7} {'guards':>7} {'bare':>7} {'a mode':>7}")
    for name, call in calls.items():
        times: dict[object, list[float]] = {contextlib.nullcontext: [], guarded: [], bare: [], Idle: []}
        for _ in range(ROUNDS):
            for setting, taken in times.items():
                with setting():
                    taken.append(microseconds(call))
        plain, guards, least, mode = map(min, times.values())
        worst = max(worst, guards - plain)
        floor = f"{least - plain:+7.1f}" if name.startswith(("mm", "conv")) else ""
        print(f"{name:18} {plain:7.1f} {guards - plain:+7.1f} {floor:7} {mode - plain:+7.1f}")
    return int(worst > LIMIT or bool(profile.events()))


if __name__ == "__main__":
    sys.exit(main())
