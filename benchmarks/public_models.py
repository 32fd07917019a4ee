"""`opvet verify` on public models from the Hugging Face hub, each on two stock backends.

    python -m benchmarks.public_models                  # all; downloads about 5 GB
    python -m benchmarks.public_models t5 piper --out runs
    python -m benchmarks.public_models --source         # ten of them, each against its PyTorch source

Each `wrong` is a fault of the runtime or a false alarm. With `--out`, its repro is kept to tell which.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import torch

from .cost import measure

_ROOT = Path(__file__).resolve().parent.parent
_TEXTS = ["The film was slow to start, but its last hour is the best thing I saw this year.", "Not worth it."]
_MODEL_FILE = """import sys

sys.path.append({root!r})
from benchmarks.public_models import MODELS

model, named = MODELS[{name!r}].load()
inputs = tuple(named.values())
"""

Inputs = dict[str, torch.Tensor]


def picture(_: str, side: int = 224) -> Inputs:
    """A bright disc and a dark box on a shaded, grainy ground."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, side)] * 2, indexing="ij")
    image = torch.stack([0.6 * y, 0.4 * x - 0.3 * y, 0.5 - y])
    image += 0.1 * torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    image[:, (x - 0.3) ** 2 + (y + 0.2) ** 2 < 0.15] = torch.tensor([[2.2], [1.1], [-0.8]])
    image[:, ((x + 0.5).abs() < 0.25) & ((y - 0.4).abs() < 0.35)] = -1.9
    return {"pixel_values": image[None]}


def sentences(repository: str) -> Inputs:
    """Two, so that one is padded."""
    from transformers import AutoTokenizer

    return dict(AutoTokenizer.from_pretrained(repository)(_TEXTS, padding=True, return_tensors="pt"))


def sentence_pairs(repository: str) -> Inputs:
    inputs = sentences(repository)
    return {**inputs, "decoder_input_ids": inputs["input_ids"][:, :6].contiguous()}


def vowel(_: str) -> Inputs:
    """A second at 16 kHz: harmonics of a falling pitch, which swell and fade over faint noise."""
    time = torch.arange(16_000) / 16_000
    phase = 2 * math.pi * (140 * time - 15 * time**2)
    sound = (
        sum(torch.sin(k * phase) / (1 + abs(k - 5)) for k in range(1, 20)) * torch.sin(math.pi * time) ** 4
    )
    sound = sound + 0.01 * torch.randn(time.shape, generator=torch.Generator().manual_seed(0))
    return {"input_values": (sound / sound.std())[None]}


def spectrogram(repository: str) -> Inputs:
    """The vowel as Whisper takes it, and the tokens that ask for an English transcript."""
    from transformers import AutoFeatureExtractor

    sound = vowel(repository)["input_values"][0].numpy() / 10
    extract = AutoFeatureExtractor.from_pretrained(repository)
    features = extract(sound, sampling_rate=16_000, return_tensors="pt")["input_features"]
    return {"input_features": features, "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]])}


@dataclass(frozen=True)
class Pretrained:
    """A model of transformers. It is verified as a `.py` file, which opvet exports for an ONNX backend."""

    repository: str
    head: str
    inputs: Callable[[str], Inputs]
    backends: tuple[str, ...] = ("onnxruntime", "openvino")
    dtype: torch.dtype = torch.float32
    keywords: Mapping[str, bool] = field(default_factory=dict)

    def load(self) -> tuple[torch.nn.Module, Inputs]:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = getattr(transformers, self.head).from_pretrained(self.repository, dtype=self.dtype).eval()
        inputs = self.inputs(self.repository)
        inputs = {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        return _Called(model, tuple(inputs), self.keywords).eval(), inputs

    def source(self, name: str, folder: Path) -> list[str]:
        """The arguments that name the float32 model which this one is made from."""
        path = folder / f"{name}_source.py"
        path.write_text(
            _MODEL_FILE.format(root=str(_ROOT), name=name).replace(".load()", ".unconverted.load()")
        )
        return ["--source", str(path)]

    @property
    def unconverted(self) -> Pretrained:
        return replace(self, dtype=torch.float32)

    def arguments(self, name: str, folder: Path) -> list[str]:
        self.load()  # the download is not measured
        path = folder / f"{name}_model.py"
        path.write_text(_MODEL_FILE.format(root=str(_ROOT), name=name))
        return [str(path)]


class _Called(torch.nn.Module):
    """A model with its keywords set, which takes its inputs by position."""

    def __init__(self, model: torch.nn.Module, names: tuple[str, ...], keywords: Mapping[str, bool]) -> None:
        super().__init__()
        self.model, self.names, self.keywords = model, names, keywords

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.keywords)


@dataclass(frozen=True)
class Traced(Pretrained):
    """An ONNX file from PyTorch's older exporter, perhaps quantised to 8 bits by ONNX Runtime's tool."""

    quantised: Literal["", "dynamic", "static"] = ""

    def arguments(self, name: str, folder: Path) -> list[str]:
        from onnxruntime import quantization

        model, inputs = self.load()
        path, given = folder / f"{name}.onnx", folder / f"{name}.npz"
        axes = {key: {0: "batch"} for key in inputs}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values = tuple(inputs.values())
            torch.onnx.export(model, values, path, input_names=list(inputs), dynamic_axes=axes, dynamo=False)
        arrays = {kept.name: inputs[kept.name].numpy() for kept in onnx.load(path).graph.input}
        np.savez(given, **arrays)
        batches = iter([arrays])

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> Any:
                return next(batches, None)

        if self.quantised == "static":
            quantization.quantize_static(path, path, Reader(), op_types_to_quantize=["Conv", "MatMul", "Add"])
        elif self.quantised == "dynamic":
            quantization.quantize_dynamic(path, path)
        return [str(path), "--inputs", str(given)]


@dataclass(frozen=True)
class Published:
    """An ONNX file as its publisher made it, on the inputs that opvet makes."""

    repository: str
    file: str
    options: tuple[str, ...] = ()
    backends: tuple[str, ...] = ("onnxruntime", "openvino")

    def arguments(self, name: str, folder: Path) -> list[str]:
        from huggingface_hub import hf_hub_download

        return [hf_hub_download(self.repository, self.file), *self.options]


@dataclass(frozen=True)
class Optimised(Published):
    """A published BERT, fused by ONNX Runtime's transformer optimiser and quantised to 4 bits."""

    backends: tuple[str, ...] = ("onnxruntime",)

    def arguments(self, name: str, folder: Path) -> list[str]:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
        from onnxruntime.transformers.optimizer import optimize_model

        source, *options = super().arguments(name, folder)
        fused = optimize_model(source, "bert", opt_level=0).model
        quantiser = MatMulNBitsQuantizer(fused, block_size=32, is_symmetric=True, accuracy_level=4)
        quantiser.process()
        onnx.save(quantiser.model.model, path := folder / f"{name}.onnx")
        return [str(path), *options]


@dataclass(frozen=True)
class Built:
    """A decoder with a cache and 4-bit weights, from the model builder of onnxruntime-genai."""

    repository: str
    backends: tuple[str, ...] = ("onnxruntime",)

    def arguments(self, name: str, folder: Path) -> list[str]:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", self.repository]
        places = ["-o", str(folder / name), "-c", str(folder / "downloads")]
        settings = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *places, *settings], check=True, capture_output=True)
        return [str(folder / name / "model.onnx")]


_NO_CACHE = {"use_cache": False}
MODELS: dict[str, Pretrained | Published | Built] = {
    "dinov2": Pretrained("facebook/dinov2-small", "AutoModel", picture, ("torch:cpu", "openvino")),
    "e5": Traced("intfloat/e5-small-v2", "AutoModel", sentences),
    "vit-int8": Traced(
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        partial(picture, side=64),
        keywords={"interpolate_pos_encoding": True},
        quantised="static",
    ),
    "reranker-half": Pretrained(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "AutoModelForSequenceClassification",
        sentences,
        dtype=torch.float16,
    ),
    "squad": Traced(
        "distilbert/distilbert-base-cased-distilled-squad", "AutoModelForQuestionAnswering", sentences
    ),
    "distilbert": Pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        sentences,
    ),
    "ner": Pretrained(
        "dslim/bert-base-NER", "AutoModelForTokenClassification", sentences, ("torch:cpu", "openvino")
    ),
    "roberta-int8": Traced("FacebookAI/roberta-base", "AutoModelForMaskedLM", sentences, quantised="dynamic"),
    "minilm12-int8": Traced(
        "sentence-transformers/all-MiniLM-L12-v2", "AutoModel", sentences, quantised="static"
    ),
    "bert-int8": Traced("google-bert/bert-base-cased", "AutoModel", sentences, quantised="dynamic"),
    "mpnet-half": Pretrained(
        "sentence-transformers/all-mpnet-base-v2",
        "AutoModel",
        sentences,
        ("torch:cpu", "onnxruntime"),
        torch.float16,
    ),
    "t5": Traced("google-t5/t5-small", "AutoModelForSeq2SeqLM", sentence_pairs, keywords=_NO_CACHE),
    "flan-t5": Traced("google/flan-t5-small", "AutoModelForSeq2SeqLM", sentence_pairs, keywords=_NO_CACHE),
    "smollm2-bfloat16": Pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        sentences,
        ("torch:cpu", "openvino"),
        torch.bfloat16,
    ),
    "wav2vec2": Pretrained(
        "facebook/wav2vec2-base-960h", "AutoModelForCTC", vowel, ("torch:cpu", "onnxruntime")
    ),
    "whisper-base": Pretrained(
        "openai/whisper-base", "AutoModel", spectrogram, ("torch:cpu", "onnxruntime"), keywords=_NO_CACHE
    ),
    "minilm-int4": Optimised("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "smollm2-int4": Built("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "piper": Published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": Published(
        "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", ("--dim", "sequence_length=4")
    ),
}
_WITH_SOURCE = (
    "e5 squad t5 flan-t5 distilbert reranker-half mpnet-half smollm2-bfloat16 bert-int8 roberta-int8"
)
_COLUMNS = "{:17} {:19} {:>6} {:>11} {:>5} {:>5} {:>9} {:>6} {:>9}  {:11} {:>6} {:>7}"


def row(name: str, backend: str, arguments: list[str], out: Path) -> tuple[str, bool]:
    """One run as a line of the table, and whether it passed."""
    cost = measure([sys.executable, "-m", "opvet", "verify", *arguments, "-b", backend, "--out", out])
    stored = out / "report.json"
    report = json.loads(stored.read_text()) if stored.exists() else {}
    if report.get("state") != "finished":
        return f"{name:17} {backend:19} ended with status {cost.status}: {cost.output[-300:]}", False
    (out / "terminal.txt").write_text(cost.output)
    model, found = report["model"], Counter(finding["verdict"] for finding in report["findings"])
    nodes = model["nodes_judged"], model["nodes"] - model["nodes_judged"]
    findings = found["wrong"], found["crash"], found["imprecise"]
    stages = Counter(finding["stage"] for finding in report["findings"])
    spent = f"{cost.cpu:.0f}", f"{cost.peak / 1e9:.1f}"
    return _COLUMNS.format(
        name,
        backend,
        *nodes,
        *findings,
        stages["export"],
        stages["precision"],
        model["whole"]["verdict"],
        *spent,
    ), not cost.status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--out", type=Path, help="a folder to keep the models' files and the runs in")
    parser.add_argument("--source", action="store_true", help="compare with the source too, on one backend")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}; choose among {', '.join(MODELS)}")
    titles = (
        "judged",
        "not checked",
        "wrong",
        "crash",
        "imprecise",
        "export",
        "precision",
        "whole",
        "CPU s",
        "peak GB",
    )
    print(_COLUMNS.format("model", "backend", *titles), flush=True)
    passed = True
    for name in options.names or (_WITH_SOURCE.split() if options.source else MODELS):
        with tempfile.TemporaryDirectory() as scratch:
            folder = options.out or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            model = MODELS[name]
            arguments, backends = model.arguments(name, folder), model.backends
            if options.source and isinstance(model, Pretrained):
                arguments, backends = [*arguments, *model.source(name, folder)], backends[:1]
            for backend in backends:
                line, clean = row(name, backend, arguments, folder / f"{name}-{backend.partition(':')[0]}")
                print(line, flush=True)
                passed &= clean
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
