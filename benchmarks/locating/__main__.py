"""From a model with one fault to its smallest case, beside Polygraphy and PyTorch's accuracy minifier.

    python -m benchmarks.locating [onnx] [inductor]

The ONNX fault is a real one of ONNX Runtime 1.32. Each route's commands are counted together. opvet gets two
rows: up to the moment at which `report.json` names the faulty nodes, and the whole run with its diagnosis.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx

from ..cost import Cost, cpu_so_far, measure
from . import resnet

_HERE = Path(__file__).parent
_POLYGRAPHY = (sys.executable, Path(sys.executable).with_name("polygraphy"))

Row = tuple[str, Cost, str]  # the route, its cost, and what it ends on


def _opvet(
    folder: Path, faulty: str, *arguments: str | Path, env: dict[str, str] | None = None
) -> Iterator[Row]:
    """`faulty` is a pattern for the names of the nodes at fault."""
    before, peak, located = cpu_so_far(), 0, []

    def look(seconds: float, resident: int) -> None:
        nonlocal peak
        peak = max(peak, resident)
        with contextlib.suppress(FileNotFoundError):
            for finding in (
                () if located else json.loads((folder / "run/report.json").read_text())["findings"]
            ):
                if (nodes := finding["nodes"]) and all(re.fullmatch(faulty, name) for name in nodes):
                    located.append((Cost(cpu_so_far() - before, seconds, peak), f"{len(nodes)} nodes"))

    cost = measure([sys.executable, "-m", "opvet", "verify", *arguments, "--out", "run"], folder, env, look)
    if cost.status != 1 or not located:
        yield "opvet verify", cost, f"not located: {cost.output[-500:]}"
        return
    yield "opvet, to the located nodes", *located[0]
    cases = []
    for path in sorted(folder.glob("run/findings/*/program.json")):
        program = json.loads(path.read_text())
        elements = sum(math.prod(tensor["shape"]) for tensor in program["inputs"].values())
        cases.append(f"{len(program['nodes'])} nodes, {elements:,} input elements")
    yield "opvet, the whole run", cost, "; ".join(cases)


def _reduce(folder: Path, *arguments: str | Path) -> tuple[Cost, str]:
    reduced = folder / "reduced.onnx"
    reduced.unlink(missing_ok=True)
    cost = measure([*_POLYGRAPHY, "debug", "reduce", "model.onnx", "-o", reduced, *arguments], folder)
    if not reduced.exists():
        return cost, f"nothing: {cost.output[-500:]}"
    graph = onnx.load(reduced).graph
    shapes = [[dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in graph.input]
    elements = sum(map(math.prod, [*shapes, *(constant.dims for constant in graph.initializer)]))
    guilty = sum(node.name.startswith(resnet.FAULTY) for node in graph.node)
    return cost, f"{len(graph.node)} nodes ({guilty} of the fusion), {elements:,} input elements"


def _onnx(folder: Path) -> Iterator[Row]:
    onnx.save(resnet.model(), folder / "model.onnx")
    yield from _opvet(folder, f"{resnet.FAULTY}/.*", "model.onnx", "-b", "onnxruntime")
    check = ("--check", sys.executable, _HERE / "unoptimised.py", "polygraphy_debug.onnx")
    yield "Polygraphy, with a check script", *_reduce(folder, *check)

    # With every tensor marked as an output nothing is fused, so these results serve as the reference.
    saving = "run model.onnx --onnxrt --onnx-outputs mark all --save-inputs in.json --save-outputs out.json"
    cost = measure([*_POLYGRAPHY, *saving.split()], folder)
    cost += measure([*_POLYGRAPHY, "data", "merge", "in.json", "out.json", "-o", "all.json"], folder)
    comparing = "run polygraphy_debug.onnx --onnxrt --load-inputs all.json --load-outputs out.json"
    check = ("--check", *_POLYGRAPHY, *comparing.split(), "--atol", "1e-3", "--rtol", "1e-3")
    reducing, case = _reduce(folder, "--load-inputs", "all.json", *check)
    yield "Polygraphy, with saved layers", cost + reducing, case


def _inductor(folder: Path) -> Iterator[Row]:
    def fresh_cache(name: str) -> dict[str, str]:
        return {"TORCHINDUCTOR_CACHE_DIR": str(folder / name), "TORCHINDUCTOR_COMPILE_THREADS": "1"}

    # Both start with a precompiled header and with the probes of the ISA built, and with no kernel.
    warming = "import torch; torch.compile(lambda x: x.cos())(torch.ones(99))"
    measure([sys.executable, "-c", warming], folder, fresh_cache("minifier"))
    measure([sys.executable, "-m", "opvet", "backends", "-b", "inductor:cpu"], folder, fresh_cache("opvet"))
    model = _HERE / "layers.py"
    yield from _opvet(folder, "11", model, "-b", "inductor:cpu", "--preload", model, env=fresh_cache("opvet"))

    cache = fresh_cache("minifier")
    asked = {"TORCHDYNAMO_REPRO_AFTER": "aot", "TORCHDYNAMO_REPRO_LEVEL": "4"}
    cost = measure([sys.executable, model], folder, cache | asked)
    for launcher in folder.glob("torch_compile_debug/*/minifier/minifier_launcher.py"):
        # By default each try gets a process of its own, which costs far more.
        cost += measure([sys.executable, launcher, "minify", "--no-isolate"], folder, cache)
    if not (folder / "repro.py").exists():
        yield "PyTorch's minifier", cost, f"nothing: {cost.output[-500:]}"
        return
    repro = (folder / "repro.py").read_text()
    nodes = len(re.findall(r"= torch\.ops\.", repro))
    shapes = re.findall(r"reader\.tensor\(\w+, \(([\d, ]*)\)", repro)
    elements = sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
    yield "PyTorch's minifier", cost, f"{nodes} nodes, {elements:,} input elements"


_MODELS: dict[str, Callable[[Path], Iterator[Row]]] = {"onnx": _onnx, "inductor": _inductor}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("models", nargs="*", default=list(_MODELS), metavar="|".join(_MODELS))
for name in parser.parse_args().models:
    if name not in _MODELS:
        parser.error(f"{name} is none of {', '.join(_MODELS)}")
    with tempfile.TemporaryDirectory() as scratch:
        for route, spent, result in _MODELS[name](Path(scratch)):
            print(f"{name:9}{route:33}{spent!s:22}{result}", flush=True)
