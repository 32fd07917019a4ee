"""Which of a Ray cluster's resources a backend needs, and the nodes that have it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._backends import BackendSpec
from .._errors import UsageError

# By the names that Ray gives to the hardware that it detects.
_DEVICES = {
    "CPU": "cpu ref llvm clang python portable xnnpack dnnl openvino",
    "GPU": "gpu cuda nv tensorrt nvtensorrtrtx hip rocm amd migraphx xpu mps metal cl vulkan webgpu dml",
    "TPU": "xla",
}
_INDIVISIBLE = ("FURIOSA", "HPU", "MBLT", "RBLN", "TPU", "TTNPU", "neuron_cores")  # Ray refuses a fraction


@dataclass(frozen=True)
class Slot:
    """The share of a node's resource that one remote checker takes."""

    node: str
    resource: str
    amount: float
    takes_gpu: bool = False  # as much of a GPU too, since only that makes Ray choose one for the worker

    def options(self) -> dict[str, Any]:
        """The options of its Ray actor. On a device it claims no core, since none may be free."""
        if self.resource == "CPU":
            return {"num_cpus": self.amount}
        if self.resource == "GPU":
            return {"num_cpus": 0, "num_gpus": self.amount}
        gpu = {"num_gpus": self.amount} if self.takes_gpu else {}
        return {"num_cpus": 0, **gpu, "resources": {self.resource: self.amount}}


def slots(spec: BackendSpec, nodes: Mapping[str, Mapping[str, float]], jobs: int) -> list[Slot]:
    """`jobs` slots on each device, or for the CPU on each node. `nodes` gives each node's resources."""
    device = re.split(r"[:.]", spec.device)[0].lower().removesuffix("executionprovider")
    offered = {name for resources in nodes.values() for name, amount in resources.items() if amount >= 1}
    device = device or ("gpu" if spec.name == "migraphx" and "GPU" in offered else "cpu")
    resource = _resource(device, offered)
    if resource not in offered:
        known = (
            ", ".join(sorted(name for name in offered if not re.match("node:|.*memory$", name))) or "nothing"
        )
        raise UsageError(
            f"{spec} needs the resource {resource}, and the cluster's nodes offer {known}. "
            f"Start the nodes that have the device with `ray start {_declaration(resource)}`."
        )
    found = []
    for node, resources in nodes.items():
        units = int(resources.get(resource, 0))
        if resource == "CPU":
            found += [Slot(node, resource, 1)] * min(units, jobs)
            continue
        gpus = int(resources.get("GPU", 0))
        is_gpu = device in _DEVICES["GPU"].split()
        if is_gpu:  # on a node where Ray knows of no GPU, every worker would use the first
            units = min(units, gpus or 1)
        each = 1 if resource in _INDIVISIBLE else jobs
        share = math.floor(10_000 / each) / 10_000  # Ray counts in these steps
        found += [Slot(node, resource, share, is_gpu and gpus > 0)] * (units * each)
    return found


def _resource(device: str, offered: set[str]) -> str:
    """A resource that is named after the device is preferred, so a cluster can tell its GPUs apart."""
    named = (name for name in sorted(offered) if name.lower() == device)
    usual = (resource for resource, devices in _DEVICES.items() if device in devices.split())
    return next(named, next(usual, device))


def _declaration(resource: str) -> str:
    flags = {"CPU": "--num-cpus 1", "GPU": "--num-gpus 1"}
    return flags.get(resource, f"""--resources '{{"{resource}": 1}}'""")
