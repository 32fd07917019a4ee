"""Which files must travel with a model, a kernel, a preload or an adapter.

Only those that it names are chosen: its folder may also hold data sets and secrets.
"""

from __future__ import annotations

import ast
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath

_INSTALLED = {"site-packages", "dist-packages"}
_IMPORTS_BY_NAME = re.compile(rb"\b(import_module|__import__)\b")
_PRETRAINED = ("*.json", "*.txt", "*.model")  # beside the weights, in a Hugging Face folder


@dataclass(frozen=True)
class Belonging:
    """A file or a folder, and the absolute path at which it must seem to lie."""

    place: Path
    path: Path

    def __truediv__(self, name: str) -> Belonging:
        return Belonging(Path(os.path.normpath(self.place / name)), self.path / name)


def mirrored(place: str | PurePath) -> str:
    """An absolute path as a relative one, with slashes. Files that are near each other stay so."""
    anchor, *parts = PurePath(os.path.normpath(place)).parts
    return "/".join(filter(None, ("files", re.sub(r"\W", "", anchor), *parts)))


def of_graph(path: str) -> list[Belonging]:
    """An ONNX file and its external data."""
    from ..._dialects.onnx.files import data_files

    model = _in_place(Path(path))
    data = data_files(model.path).items()
    return [model, *(Belonging((model / ".." / name).place, file) for name, file in data)]


def of_code(name: str) -> list[Belonging]:
    """A file, a Hugging Face folder or a module, with the local modules and the files that it names.

    A module from elsewhere on the path is placed in the working directory, where the worker looks last.
    """
    here = _in_place(Path.cwd())
    roots = [here, *_moved([Path(os.path.abspath(entry)) for entry in sys.path], here)]
    if not os.path.isabs(name):
        waiting = _module(name, roots)
    elif (first := _in_place(Path(name))).path.is_dir():
        return list(_pretrained(first))
    else:
        waiting, folder = [first], first.path.parent
        roots[:0] = [] if folder.name in _INSTALLED else [_in_place(folder)]
    found: dict[Belonging, None] = {}
    while waiting:
        if (file := waiting.pop()) not in found:
            found[file] = None
            waiting += _named_in(file, roots, here) if file.path.suffix.lower() == ".py" else ()
    return list(found)


def _in_place(path: Path) -> Belonging:
    return Belonging(Path(os.path.normpath(path)), path)


def _moved(folders: Sequence[Path], here: Belonging) -> list[Belonging]:
    """Those that hold the user's own code, and not what is installed, each as if it were `here`."""
    standard = sysconfig.get_path("stdlib")
    own = (it for it in folders if _INSTALLED.isdisjoint(it.parts) and not it.is_relative_to(standard))
    return [Belonging(here.place, folder) for folder in own]


def _named_in(file: Belonging, roots: list[Belonging], here: Belonging) -> Iterator[Belonging]:
    """The modules and files that a Python file names. It adds the folders that it names to `roots`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source := file.path.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # whoever imports it will say so
        return
    folder = Belonging(file.place.parent, file.path.parent)
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    texts = sorted({it for it in constants if isinstance(it, str) and it.isprintable() and len(it) < 256})
    named = list(_named_paths(list(filter(_is_relative, texts)), [folder, here]))
    folders = [each for each in named if each.path.is_dir()]
    yield from (each for each in named if each.path.is_file())
    for each in folders:
        yield from _pretrained(each)
    # The file may put any folder that it names on the import path.
    far = [Path(text) for text in texts if os.path.isabs(text) and os.path.isdir(text)]
    roots += [each for each in (*folders, *_moved(far, here)) if each not in roots]
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            bases = [folder / "/".join([".."] * (node.level - 1))] if node.level else roots
            for alias in node.names:
                yield from _module(".".join(filter(None, (node.module, alias.name))), bases)
    if _IMPORTS_BY_NAME.search(source) and folder.path.name not in _INSTALLED:
        yield from (folder / each.name for each in folder.path.glob("[!.]*.py"))
        for text in texts:
            yield from _module(text, roots)


def _is_relative(text: str) -> bool:
    """Whether a text may be a relative path. A hidden file, such as `.env`, never travels."""
    parts = [part for part in PurePath(text).parts if part != ".."]
    return bool(parts) and not PurePath(text).anchor and not any(part.startswith(".") for part in parts)


def _named_paths(texts: Sequence[str], folders: Sequence[Belonging], depth: int = 3) -> Iterator[Belonging]:
    """What the texts name in these folders, alone or joined, as in `here / "weights" / "a.pt"`."""
    named = [folder / text for folder in folders for text in texts if os.path.exists(folder.path / text)]
    yield from named
    if depth > 1:
        yield from _named_paths(texts, [each for each in named if each.path.is_dir()], depth - 1)


def _module(name: str, roots: Sequence[Belonging]) -> list[Belonging]:
    """The files that importing a dotted name runs, from the first root that has any."""
    parts = name.split(".")
    if parts[0] == "opvet" or not parts[0].isidentifier():
        return []
    for folder in roots:
        files, top = [], folder / parts[0]
        for part in parts:
            if os.path.isfile((package := folder / part / "__init__.py").path):
                files.append(package)
            elif os.path.isfile((module := folder / f"{part}.py").path):
                files.append(module)
                break
            folder /= part
        if files:
            return [] if _is_compiled(top.path) else files
    return []


@cache
def _is_compiled(package: Path) -> bool:
    """Such a package is built for this machine. It may be the very runtime that the other one has too."""
    is_package = (package / "__init__.py").exists()
    return is_package and any(file.suffix in (".pyd", ".so") for file in package.rglob("*"))


def _pretrained(folder: Belonging) -> Iterator[Belonging]:
    """The files that `from_pretrained` reads. None if it is no Hugging Face folder."""
    weights = [*folder.path.glob("*.safetensors")] or [*folder.path.glob("pytorch_model*.bin")]
    if weights and (folder.path / "config.json").is_file():
        others = (file for pattern in _PRETRAINED for file in folder.path.glob(pattern))
        yield from (folder / file.name for file in (*weights, *others) if not file.name.startswith("."))
