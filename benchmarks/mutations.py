"""The judge's mutation tests at full size: every operator and dtype, on every kind of values.

    python -m benchmarks.mutations [--seed 0] [--list]

Run it from the repository's root. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import os
import sys
import warnings
from pathlib import Path

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

_COLUMNS = ("float32", "float16", "bfloat16")
_TARGET = 0.995


def main(seed: int, listing: bool) -> int:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    mutations, samples, methods = map(
        importlib.import_module, ("mutations", "mutations.samples", "mutations.methods")
    )
    sources = methods.of_methods(seed), samples.of_operators("aten", seed), samples.of_operators("onnx", seed)
    score = mutations.score(itertools.chain(*sources), seed)
    if listing:
        print(*score.missed, sep="\n")
    print(*score.accused, sep="\n")
    print("| Family |", " | ".join(_COLUMNS), "| Other dtypes |\n|---|---|---|---|---|")
    for family in [*sorted({family for _, family, _ in score.counts}), None]:
        pairs = [[score.total(what, family, dtype) for what in ("caught", "spoiled")] for dtype in _COLUMNS]
        whole = [score.total(what, family) for what in ("caught", "spoiled")]
        pairs.append([total - sum(column) for total, *column in zip(whole, *pairs, strict=True)])
        cells = (f"{caught:,} / {spoiled:,}" if spoiled else "" for caught, spoiled in pairs)
        print(f"| {family or 'all'} |", " | ".join(cells), "|")
    share = score.total("caught") / score.total("spoiled")
    print(f"{share:.2%} of {score.total('spoiled'):,} spoiled results are wrong.")
    verdicts = (
        f"{score.total(f'allowed {name}'):,} {name}" for name in ("ok", "imprecise", "undecided", "wrong")
    )
    print(f"Of {score.total('allowed'):,} allowed results: {', '.join(verdicts)}.")
    return int(share < _TARGET or bool(score.accused))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--list", action="store_true", help="print each spoiled result that did not fail")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.exit(main(arguments.seed, arguments.list))
