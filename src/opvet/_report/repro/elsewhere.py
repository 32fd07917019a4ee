"""What a repro needs to run on the machine of `--ssh`, which does not have the user's files."""

from __future__ import annotations

import io
import os
import zipfile
from pathlib import Path

from ... import _custom
from ..._backends.ssh.belongings import mirrored, of_code
from ..._dialects.literals import Attachments
from ..._program import Program
from ..target import Target

FILES = "files.zip"


def with_own_files(body: str, program: Program, target: Target, attachments: Attachments) -> str:
    """The script, changed so that it takes its preloads and its kernel from an archive beside it."""
    kernels = filter(None, map(_custom.KERNELS.get, program.ops))
    names = [*target.preloads, *(path for each in kernels for path in (each.file, each.source) if path)]
    files = {mirrored(each.place): each.path for name in names for each in of_code(name)}
    if not files:
        return body
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, file in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED)
    attachments.file(FILES, packed.getvalue())
    paths = [Path(name) for name in names if os.path.isabs(name)]
    for path in dict.fromkeys(map(str, (*paths, *(path.parent for path in paths), Path.cwd()))):
        body = body.replace(repr(path), f"os.path.join(unpacked.name, {mirrored(path)!r})")
    unpacking = [
        "import shutil, tempfile",
        "unpacked = tempfile.TemporaryDirectory()  # for the files that this machine lacks",
        f'shutil.unpack_archive(os.path.join(os.path.dirname(__file__), "{FILES}"), unpacked.name)',
        f"sys.path.append(os.path.join(unpacked.name, {mirrored(Path.cwd())!r}))",
    ]
    first, _, rest = body.partition("\n")  # the first line sets the exit status for an error
    return "\n".join([first, *unpacking, rest])
