"""Choosing the editor for a model's file, and writing the repaired file without harm to the user's own."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

from ..._dialects import Model
from ..._dialects.roundings import Roundings
from ..._errors import UsageError
from ..._models.sources import external_data
from ..._program import Program
from ..._program.cut import Trace
from ..._remedy.search import Remedy
from ..._report.writable import Output, require_writable_folder

_EDITORS = {  # imported on use, because only one needs PyTorch
    ".onnx": "opvet._remedy.onnx.editor:OnnxEditor",
    ".pt2": "opvet._remedy.aten.editor:ExportedEditor",
}


class Editor(Protocol):
    """A model's file, open for one round of rewriting. There is one class for each kind of file."""

    remedies: Sequence[Remedy]
    inputs: Any  # the inputs to load the saved file with; None if the user's own arguments will do

    def __init__(self, path: Path, model: Model, trace: Trace) -> None: ...

    @staticmethod
    def targets(path: Path) -> list[Path]:
        """Every file that saving at `path` may write, side by side, with `path` last."""

    def in_context(self, part: Program) -> Program:
        """A part of the model, whose inputs say which of their extents and values other calls may change."""

    def replace(self, before: Program, after: Program) -> None:
        """Put a remedy's rewrite of a part in its place."""

    def keep_exact(self, roundings: Roundings, values: Collection[str]) -> list[str]:
        """Have these values of the model in float32. Returns the names of the nodes that were changed."""

    def save(self, path: Path) -> None: ...


def editor_for(source: Path) -> type[Editor]:
    """The editor for this kind of file. Raises UsageError if `repair` has none."""
    if source.suffix.lower() not in _EDITORS:
        raise UsageError(
            f"repair rewrites {' and '.join(_EDITORS)} files, and {source.name} is none. For a PyTorch model "
            "in a .py file, run `opvet verify` and then `opvet guard`, or export it with torch.export.save."
        )
    editor: type[Editor] = resolve_name(_EDITORS[source.suffix.lower()])
    return editor


def outputs(source: Path, targets: Sequence[Path]) -> list[Output]:
    """Those of `targets` that repairing `source` writes. Raises UsageError if they cannot go there."""
    for target in targets:
        if target.exists() and not target.is_file():
            raise UsageError(f"{target} is no plain file. Name the repaired model's file with -o.")
    target = targets[-1]
    if target.suffix.lower() != source.suffix.lower():
        raise UsageError(
            f"-o {target.name}: the repaired model is a {source.suffix} file too. End its name so."
        )
    require_writable_folder(target.parent, target, "Change -o.")
    weights = targets[:-1] if external_data(source) else []
    return [
        *(Output("-o", path, partial(_belongs_only_to, target)) for path in weights),
        Output("-o", target),
    ]


def _belongs_only_to(model: Path, weights: Path) -> bool:
    """Whether these are the weights of the model that is replaced with them, and of no other beside it."""
    if model.is_symlink() or weights not in external_data(model):
        return False
    others = (path for path in model.parent.iterdir() if path != model)
    data = (path for other in others for path in external_data(other) if os.path.exists(path))
    return not any(map(weights.samefile, data))


def save(editor: Editor, path: Path) -> None:
    """Save a round's result in the scratch folder."""
    try:
        path.parent.mkdir(exist_ok=True)
        editor.save(path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from error


def install(staged: Sequence[Path], targets: Sequence[Path]) -> None:
    """Move finished files into place by renaming, so that no link is followed and no half file is left."""
    folder = targets[-1].parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".opvet-", dir=folder) as beside:
            pairs = zip(staged, targets, strict=True)
            moves = [(shutil.move(file, beside), to) for file, to in pairs if file.exists()]
            for file, to in moves:
                os.replace(file, to)
    except OSError as error:
        raise UsageError(
            f"Cannot write {targets[-1]}: {error.strerror}. Name another file with -o."
        ) from error
