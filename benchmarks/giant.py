"""One case past 2^32 elements for each of a few operators, beside comparing the whole result on the CPU.

    python -m benchmarks.giant [--device cuda] [--dtype float16] [OPERATOR ...]

In float16 the device needs 18 GB, and the peer as much again on the host. Memory is the host's.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

from .cost import measure

_CALLS = {
    "softmax": "x.softmax(-1)",
    "layer_norm": "torch.layer_norm(x, x.shape[-1:])",
    "cumsum": "x.cumsum(-1, dtype=x.dtype)",
    "neg": "x.neg()",
    "relu": "x.relu()",
}
_PEER = """
import sys, torch
call = lambda x: {call}
x = torch.empty(2**22 + 61, 1024, dtype=torch.{dtype}, device="{device}")
for rows in x.split(2**16):
    rows.random_(0, 4)
got, x = call(x).cpu(), x.cpu()
try:
    for rows, result in zip(x.split(2**16), got.split(2**16)):
        torch.testing.assert_close(result, call(rows))
except AssertionError:
    sys.exit(3)
"""

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("operators", nargs="*", default=list(_CALLS), metavar="|".join(_CALLS))
parser.add_argument("--device", default="cuda")
parser.add_argument("--dtype", default="float16")
arguments = parser.parse_args()
for name in arguments.operators:
    if name not in _CALLS:
        parser.error(f"{name} is none of {', '.join(_CALLS)}")
    with tempfile.TemporaryDirectory() as run:
        options = f"-b torch:{arguments.device} --ops aten.{name} --dtypes {arguments.dtype} --cases 1"
        cost = measure([sys.executable, "-m", "opvet", "sweep", "--giant", *options.split(), "--out", run])
        if cost.status == 2:
            sys.exit(cost.output)
        counts = json.loads(Path(run, "report.json").read_text())["counts"]
    verdicts = ", ".join(verdict for verdict, count in counts.items() if count)
    print(f"{name:12}{'opvet':14}{cost.wall:6.1f} s, {cost}: {verdicts}", flush=True)
    script = _PEER.format(call=_CALLS[name], dtype=arguments.dtype, device=arguments.device)
    cost = measure([sys.executable, "-c", script])
    verdict = {0: "close", 3: "not close"}.get(cost.status, f"failed: {cost.output[-200:]}")
    print(f"{name:12}{'assert_close':14}{cost.wall:6.1f} s, {cost}: {verdict}", flush=True)
