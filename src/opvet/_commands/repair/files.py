"""Model files: the editor for each kind, and writing one without harm to the user's own."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from ..._dialects import Model
from ..._errors import UsageError
from ..._models.sources import external_data
from ..._program import Program
from ..._program.cut import Trace
from ..._remedy.search import Remedy
from ..._report.writable import Output, require_writable_folder

_EDITORS = {".onnx": "..._remedy.onnx.editor", ".pt2": "..._remedy.aten.editor"}  # modules of an `Editor`


class Editor(Protocol):
    """A kind of model file, open for one round of rewriting."""

    remedies: Sequence[Remedy]
    inputs: Any  # for `models.load`, so that the saved file gets those that the model had

    def __init__(self, path: Path, model: Model, trace: Trace) -> None: ...

    @staticmethod
    def targets(path: Path) -> list[Path]:
        """Every file that saving at `path` may write, side by side, with `path` last."""

    def generalised(self, case: Program) -> Program:
        """Part of the model, with each extent that other inputs may change marked as dynamic."""

    def replace(self, before: Program, after: Program) -> None:
        """Put a remedy's rewrite of a part in its place."""

    def save(self, path: Path) -> None: ...


def editor_for(source: Path) -> type[Editor]:
    if source.suffix.lower() not in _EDITORS:
        raise UsageError(
            f"repair rewrites {' and '.join(_EDITORS)} files, and {source.name} is none. For a PyTorch model "
            "in a .py file, run `opvet verify` and then `opvet guard`, or export it with torch.export.save."
        )
    editor: type[Editor] = import_module(_EDITORS[source.suffix.lower()], __package__).Editor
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
    try:
        path.parent.mkdir(exist_ok=True)
        editor.save(path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from error


def install(staged: Sequence[Path], targets: Sequence[Path]) -> None:
    """Move the files beside their targets, then rename: no link is written through, no half file left."""
    folder = targets[-1].parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".opvet-", dir=folder) as beside:
            moves = [
                (shutil.move(file, beside), to)
                for file, to in zip(staged, targets, strict=True)
                if file.exists()
            ]
            for file, to in moves:
                os.replace(file, to)
    except OSError as error:
        raise UsageError(
            f"Cannot write {targets[-1]}: {error.strerror}. Name another file with -o."
        ) from error
