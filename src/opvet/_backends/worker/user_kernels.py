"""Runs the cases of users' kernels for PyTorch's adapter. Each file is opened once."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from . import torch_devices
from .cases import AtenCase, KernelCall, KernelFacts
from .contract import StatedPrecision
from .kernel_file import open_kernel
from .kernel_harness import Harness, OtherResults


class OpenedKernel:
    """A kernel's file in the worker. Raises whatever the file does."""

    def __init__(self, call: KernelCall, device: torch.device) -> None:
        self._device = device
        try:
            self._kernel = open_kernel(call["file"], call["source"], device.type)
        except SystemExit as error:
            raise RuntimeError(f"it exits with {error.code!r} when it is imported") from None
        tensors = [value for value in self._kernel.example.values() if torch.is_tensor(value)]
        self._place = next((str(each.device) for each in tensors if each.device.type != "cpu"), "cpu")
        self._shares_weights = bool(self._kernel.kernel_weights())
        self._harness: Harness | None = None

    def facts(self) -> np.ndarray:
        """Its `KernelFacts` as JSON, in the form of a result."""
        harness = self._harness
        facts = KernelFacts(
            device=self._place,
            accepts=self._kernel.accepts is not None,
            shares_weights=self._shares_weights,
            configs=harness.configs if harness else [],
            interpreted=bool(harness and harness.interpreted),
        )
        return np.array([json.dumps(facts)])

    def function(self, case: AtenCase) -> Callable[..., Sequence[Any]]:
        """The case's `model`. It declines if the kernel raises, unless that has spoilt the device."""
        call = case["kernel"]
        self._harness = self._harness or Harness(self._kernel.on(str(self._device)), call["results"])
        scope: dict[str, Any] = {"torch": torch, "device": self._device, "kernel": self._harness}
        exec(case["source"], scope)
        checked = self._harness.checked(scope["model"], call["options"])

        def function(*tensors: torch.Tensor) -> Sequence[Any]:
            try:
                return list(checked(*tensors))
            except OtherResults:
                raise
            except Exception as error:
                torch_devices.synchronise(self._device)
                raise NotImplementedError(f"{type(error).__name__}: {error}") from error

        return function

    def damage(self, case: AtenCase) -> list[str] | None:
        """The first tensor beside which the last call wrote, in the form of `Adapter.damage`."""
        names = [*(entry["name"] for entry in case["inputs"]), *case["kernel"]["outputs"]]
        names.append("a tensor that it allocated")
        overrun = self._harness.overrun if self._harness else []
        return ["stray write", names[overrun[0]]] if overrun else None

    def precision(self, case: AtenCase, stated: StatedPrecision) -> StatedPrecision:
        """Kernels for accelerators are usually compiled to flush subnormal numbers."""
        matrix = {**stated.get("matrix", {}), **case["kernel"]["matrix"]}
        return {**stated, "matrix": matrix, "flushes_subnormals": self._device.type != "cpu"}
