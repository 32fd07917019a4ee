"""Winning accuracy back: `opvet repair` beside onnxconverter-common and NNCF. It downloads two models.

python -m benchmarks.precision [--folder DIR] [TOOL ...]

Every tool searches on two sentences. Its result is scored on four others, against the float32 model.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from .cost import measure

_MODELS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "t5": "google-t5/t5-small"}
_SENTENCES = {
    "": ["The cat sat on the warm mat all day long.", "Rates rose."],
    "_unseen": ["Our train left at six.", "Who wrote this letter?", "Add salt, then stir.", "It may snow."],
}
_BROKEN = {"minilm": "minilm_qdq.onnx", "t5": "t516.onnx"}
_TOOLS = {
    "opvet-minilm": "minilm",
    "opvet-minilm-source": "minilm",
    "nncf": "minilm",
    "opvet-t5": "t5",
    "onnxconverter-common": "t5",
}


def _feed(name: str) -> dict[str, np.ndarray]:
    return dict(np.load(f"{name}.npz"))


def _prepare(name: str) -> None:
    """Export the encoder, and narrow it with ONNX Runtime's tools at their defaults."""
    import torch
    import transformers
    from onnxruntime import quantization
    from onnxruntime.transformers.float16 import convert_float_to_float16

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            kind = transformers.T5EncoderModel if name == "t5" else transformers.AutoModel
            self.m = kind.from_pretrained(_MODELS[name], attn_implementation="eager")

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.m(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    class Reader(quantization.CalibrationDataReader):
        batches = map(_feed, [name])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.batches, None)

    keys = ["input_ids", "attention_mask"]
    for suffix, sentences in _SENTENCES.items():
        batch = transformers.AutoTokenizer.from_pretrained(_MODELS[name])(sentences, padding=True)
        np.savez(f"{name}{suffix}.npz", **{key: batch[key] for key in keys})
    if Path(_BROKEN[name]).exists():
        return
    names = {"input_names": keys, "output_names": ["h"]}
    axes = {key: {0: "batch", 1: "length"} for key in [*keys, "h"]}
    example = tuple(map(torch.tensor, _feed(name).values()))
    torch.onnx.export(Encoder().eval(), example, f"{name}.onnx", dynamo=False, dynamic_axes=axes, **names)
    if name == "t5":
        onnx.save(convert_float_to_float16(onnx.load("t5.onnx"), keep_io_types=True), _BROKEN[name])
    else:
        quantization.quantize_static("minilm.onnx", _BROKEN[name], Reader())


def _run(model: str | bytes, feed: dict[str, np.ndarray]) -> np.ndarray:
    return onnxruntime.InferenceSession(model).run(None, feed)[0]


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    one, other = (np.nan_to_num(side.astype(float).ravel(), posinf=0, neginf=0) for side in (one, other))
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


def _nncf(output: str) -> None:
    """It starts from the float32 model, and places its own quantisers."""
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf

    feed = _feed("minilm")
    right, data = _run("minilm.onnx", feed), nncf.Dataset([feed])

    def validate(model: onnx.ModelProto, _: object) -> tuple[float, list[float]]:
        cosine = _cosine(_run(model.SerializeToString(), feed), right)
        return cosine, [cosine]

    model, kind = onnx.load("minilm.onnx"), nncf.ModelType.TRANSFORMER
    fixed = nncf.quantize_with_accuracy_control(model, data, data, validate, max_drop=0.01, model_type=kind)
    onnx.save(fixed, output)


def _onnxconverter_common(output: str) -> None:
    from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision
    from onnxconverter_common.float16 import DEFAULT_OP_BLOCK_LIST

    def validate(right: list[np.ndarray], got: list[np.ndarray]) -> bool:
        return _cosine(right[0], got[0]) > 0.999

    DEFAULT_OP_BLOCK_LIST.append("Cast")  # otherwise it makes an invalid graph of the export's own casts
    model = onnx.load("t5.onnx")
    fixed = auto_convert_mixed_precision(model, _feed("t5"), validate, keep_io_types=True)
    onnx.save(fixed, output)


def _score(name: str, path: str) -> str:
    """ONNX Runtime's CPU computes float16 in float32, so T5 is also run by NumPy, which does not."""
    feed = _feed(f"{name}_unseen")
    right, share = _run(f"{name}.onnx", feed), Path(path).stat().st_size / Path(f"{name}.onnx").stat().st_size
    text = f"{share:.0%} of the float32 size, cosine {_cosine(_run(path, feed), right):.4f}"
    if name == "t5":
        with np.errstate(all="ignore"):
            return (
                f"{text}, in true float16 {_cosine(ReferenceEvaluator(path).run(None, feed)[0], right):.4f}"
            )
    count = sum(node.op_type == "QuantizeLinear" for node in onnx.load(path).graph.node)
    return f"{text}, {count} quantisers"


def _compare(tool: str, folder: Path) -> None:
    name, output = _TOOLS[tool], f"fixed-{tool}.onnx"
    command = [sys.executable, "-m", "benchmarks.precision", "--folder", str(folder), "--peer", tool]
    if tool.startswith("opvet"):
        source = ["--source", f"{name}.onnx"] if tool.endswith("source") else []
        given = [_BROKEN[name], "--inputs", f"{name}.npz", *source, "-o", output, "--out", tool]
        command = [sys.executable, "-m", "opvet", "repair", *given]
    Path(output).unlink(missing_ok=True)
    cost = measure(command, folder if tool.startswith("opvet") else Path(__file__).parents[1])
    Path(f"{tool}.log").write_text(cost.output)
    result = _score(name, output) if Path(output).exists() else cost.output.strip().splitlines()[-1]
    if tool.startswith("opvet") and (done := json.loads(Path(tool, "report.json").read_text())["repair"]):
        result += f", {len(done.get('precision', {}).get('nodes', ()))} nodes kept wide"
    print(f"{tool}: {result}; {cost}, exit status {cost.status}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=f"of {', '.join(_TOOLS)}; default: all")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "opvet-precision"))
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (folder := arguments.folder.absolute()).mkdir(exist_ok=True)
    os.chdir(folder)
    if arguments.peer:
        (_nncf if arguments.peer == "nncf" else _onnxconverter_common)(f"fixed-{arguments.peer}.onnx")
        return
    for name in _MODELS:
        if tools := [tool for tool in arguments.tools or _TOOLS if _TOOLS[tool] == name]:
            if not (Path(_BROKEN[name]).exists() and Path(f"{name}_unseen.npz").exists()):
                _prepare(name)
            print(f"{_BROKEN[name]}: {_score(name, _BROKEN[name])}", flush=True)
            for tool in tools:
                _compare(tool, folder)


if __name__ == "__main__":
    main()
