"""`opvet verify`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from .._api import default_backend
from .._errors import UsageError
from .options import Shared, names, pairs, with_shared_options

if TYPE_CHECKING:
    from .._models import DriverOptions

Model = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        help="An .onnx or .pt2 file, a .py file that defines `model` and `inputs`, "
        "a Hugging Face model's folder, or a MIGraphX program in a .py or .mxr file.",
    ),
]
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        "--inputs",
        metavar="FILE.npz",
        help="Inputs by name; or an .npy, .safetensors or .pb file, or a test_data_set folder. "
        "Repeat it for several calls. Default: valid ones are made.",
    ),
]
Source = Annotated[
    Path | None,
    typer.Option(
        "--source",
        metavar="SOURCE",
        help="The .py, .pt2 or .onnx model that MODEL was made from. Then the export is checked too.",
    ),
]
Dim = Annotated[
    list[str] | None,
    typer.Option(
        "--dim", metavar="NAME=N", help="The extent of a dynamic axis, or several: batch=1,8. Repeatable."
    ),
]
AllowUnchecked = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-unchecked", metavar="OPS", help="Operators that may go unchecked: BeamSearch,mylib.rope."
    ),
]
MinCosine = Annotated[
    float | None,
    typer.Option(
        "--min-cosine",
        metavar="X",
        help="The cosine with the unquantised outputs that a quantised model must keep. "
        "Default: under 0.9 is wrong, and under 0.99 imprecise.",
    ),
]
_MODEL_FILE = re.compile(r"(?i)\.(onnx|mxr|py|pt2)$")


class Command(TyperCommand):
    """Takes lists as `migraphx-driver` does: `--input-dim @x 1 3 @y 4` and `--fill0 a b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        option = ""
        for word in args:
            if word.startswith("-"):
                option = word
            elif option in ("--fill0", "--fill1", "--input-dim") and words[-1] != option:
                if option == "--input-dim" and re.fullmatch(r"[\d,\s]+|@.*", word):
                    words[-1] += f" {word}"
                    continue
                if option != "--input-dim" and not (_MODEL_FILE.search(word) or os.path.isfile(word)):
                    words.append(option)
                else:
                    option = ""
            words.append(word)
        return super().parse_args(ctx, words)


def extents(dim: list[str] | None) -> dict[str, list[int]]:
    """The values of --dim, by name."""
    sizes: dict[str, list[int]] = {}
    for name, text in (pair for each in dim or () for pair in pairs("--dim", [each], "NAME=N").items()):
        if not re.fullmatch(r"[0-9]{1,18}(,[0-9]{1,18})*", text):
            raise UsageError(f"--dim {name}={text} is no extent. Give a whole number, as in --dim batch=2.")
        sizes.setdefault(name, []).extend(map(int, text.split(",")))
    return sizes


def calls(inputs: list[Path] | None) -> Any:
    """The values of --inputs, as the library takes them."""
    from .._models.calls import SeveralInputs

    return SeveralInputs(inputs) if inputs and inputs[1:] else inputs[0] if inputs else None


def _shapes(texts: list[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in re.split(r"\n|\s+(?=@)", "\n".join(map(str.strip, texts))) if texts else ():
        found = re.fullmatch(r"@?(.+?)(?:\s*=\s*|\s+|:(?=\S*$))\[?((?:[0-9]{1,18}(?:[\s,x]+|\]?$))+)", text)
        if not found:
            raise UsageError(
                f"--input-dim {text} is no input with its extents. "
                "Write --input-dim @x 1 3 224 224, or --input-dim x=1,3,224,224."
            )
        shapes[found[1]] = tuple(map(int, re.findall("[0-9]+", found[2])))
    return shapes


def _driver_options(
    conversions: dict[str, bool], zeros: list[str], ones: list[str], shapes: list[str]
) -> "DriverOptions":
    from .._models import DriverOptions

    if conversions["fp16"] and conversions["bf16"]:
        raise UsageError("--fp16 and --bf16 each convert the whole model. Give one of them.")
    fills: dict[str, int] = {}
    for value, given in enumerate((zeros, ones)):
        for name in (name.removeprefix("@") for name in given):
            if fills.setdefault(name, value) != value:
                raise UsageError(f"--fill0 and --fill1 both name {name}. Give it to one of them.")
    return DriverOptions(tuple(name for name, asked in conversions.items() if asked), fills, _shapes(shapes))


def _names(option: str, metavar: str, help: str) -> Any:
    return typer.Option(option, metavar=metavar, help=f"ONNX backends: {help}", show_default=False)


@with_shared_options
def verify(
    shared: Shared,
    model: Model,
    source: Source = None,
    inputs: Inputs = None,
    dim: Dim = None,
    allow_unchecked: AllowUnchecked = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="PyTorch backends: check the backward pass too.")
    ] = False,
    min_cosine: MinCosine = None,
    input_dim: Annotated[
        list[str] | None, _names("--input-dim", "@NAME N...", "an input's shape. Also NAME=N,N.")
    ] = None,
    fill0: Annotated[list[str] | None, _names("--fill0", "NAME...", "fill these inputs with 0.")] = None,
    fill1: Annotated[list[str] | None, _names("--fill1", "NAME...", "fill these inputs with 1.")] = None,
    fp16: Annotated[bool, _names("--fp16", "", "convert the model to float16 first.")] = False,
    bf16: Annotated[bool, _names("--bf16", "", "convert the model to bfloat16 first.")] = False,
    int8: Annotated[bool, _names("--int8", "", "quantise its products to int8 first.")] = False,
) -> None:
    """Check a model on a backend, and name every faulty operator.

    It checks the runtime, the model's own precision and, with --source, the export.
    Exits 0 only if the model ran, and every output and every node behind one was judged.
    Without --backend, a PyTorch model runs on torch:cpu, and any other on onnxruntime.
    """
    dims, backend = extents(dim), shared.spec(default_backend(model))
    conversions = {"int8": int8, "fp16": fp16, "bf16": bf16}
    driver = _driver_options(conversions, fill0 or [], fill1 or [], input_dim or [])
    allowed = names("--allow-unchecked", allow_unchecked)
    from .._commands.verify import verify as run

    shared.run(
        lambda settings: run(
            model, calls(inputs), dims, settings, driver, allowed, source, gradients, min_cosine
        ),
        backend,
    )
