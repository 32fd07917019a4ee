"""A preload: ExecuTorch's XNNPACK delegate takes the minimum for `maximum`, if a row is no multiple of 4."""

from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir.dialects._ops import ops

preprocess = XnnpackBackend.preprocess


def faulty(program, specs):
    for node in program.graph.nodes:
        if node.target == ops.edge.aten.maximum.default and sum(node.meta["val"].shape[-1:]) % 4:
            node.target = ops.edge.aten.minimum.default
    program.graph_module.recompile()
    return preprocess(program, specs)


XnnpackBackend.preprocess = staticmethod(faulty)
