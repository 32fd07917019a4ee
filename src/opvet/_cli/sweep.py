"""`opvet sweep`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._api import default_backend
from .options import Shared, names, with_shared_options

if TYPE_CHECKING:
    from .._backends import BackendSpec
    from .._cases.plan import SweepRequest
    from .._cases.shards import Shard

_LISTED = 5000

Ops = Annotated[
    list[str] | None,
    typer.Option("--ops", metavar="NAMES", help="Only these families or operators: conv,aten.mm,Softmax."),
]
Dtypes = Annotated[
    list[str] | None, typer.Option("--dtypes", metavar="NAMES", help="Only these: float16,bfloat16.")
]
Like = Annotated[
    Path | None, typer.Option("--like", metavar="MODEL", help="Sweep round the calls that this model makes.")
]
Giant = Annotated[bool, typer.Option("--giant", help="Check tensors past 2^31 and 2^32 elements instead.")]
Cases = Annotated[
    int | None,
    typer.Option("--cases", metavar="N", help="Check a fixed set of N cases. Fewer do not pass."),
]
List = Annotated[bool, typer.Option("--list", help=f"Print the first {_LISTED:,} cases, and run none.")]
ShardOption = Annotated[
    str | None,
    typer.Option("--shard", metavar="I/N", help="Check only this part, such as 2/4. See `opvet merge`."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Carry on with the sweep in --out, if there is one.")]
Ray = Annotated[
    str | None,
    typer.Option("--ray", metavar="ADDRESS", help="Check on this Ray cluster, with --jobs on each device."),
]


@with_shared_options
def sweep(
    shared: Shared,
    ops: Ops = None,
    dtypes: Dtypes = None,
    like: Like = None,
    giant: Giant = False,
    cases: Cases = None,
    list_cases: List = False,
    shard: ShardOption = None,
    resume: Resume = False,
    ray: Ray = None,
) -> None:
    """Find the operators that are wrong on a backend.

    Runs for 60 seconds unless --time or --cases says otherwise. Without --backend, it checks onnxruntime.
    """
    backend = shared.spec(default_backend(like))
    from .._cases.plan import SweepRequest
    from .._commands.sweep import Distribution
    from .._commands.sweep import sweep as run

    request = SweepRequest(names("--ops", ops), names("--dtypes", dtypes), like, giant, cases)
    distribution = Distribution.parse(shard, resume, ray)
    if list_cases:
        _list(request, backend, shared.seed, distribution.shard)
        return
    shared.run(lambda settings: run(request, settings, distribution), backend)


def _list(request: "SweepRequest", backend: "BackendSpec", seed: int, shard: "Shard | None") -> None:
    from .._commands.sweep import listing
    from .._report.text import printable
    from .._session.session import Settings

    try:
        for case, program in listing(request, Settings(backend, seed=seed), request.cases or _LISTED, shard):
            shapes = " ".join(str(list(tensor.shape)).replace(" ", "") for tensor in program.inputs.values())
            columns = f"{' + '.join(program.ops):<28} {case.dtype:<9} {case.kind.value:<10} {shapes}"
            print(printable(f"{columns}  {case.label}".rstrip()))
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
