"""ONNX Runtime's graph optimisers: their names, and how each is kept from acting."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from ..contract import Switch
from .onnx_proto import GRAPH, NAME, NODE, NODE_INPUT, NODE_OUTPUT, OP_TYPE, OUTPUT, field, fields

KEEP_CASTS = "keep_casts_from"
"""A switch's option, not the runtime's: see `with_casts_kept`."""

# A session's log names its transformers, but not the rules inside the rule-based ones.
RULES = (
    "EliminateIdentity",
    "EliminateSlice",
    "UnsqueezeElimination",
    "EliminateDropout",
    "ExpandElimination",
    "CastElimination",
    "CastChainElimination",
    "PreShapeNodeElimination",
    "NoopElimination",
    "DivMulFusion",
    "FuseReluClip",
    "GemmSumFusion",
    "GemmTransposeFusion",
    "NotWhereFusion",
    "ConvAddFusion",
    "ConvMulFusion",
    "ConvBNFusion",
    "Pad_Fusion",
    "MatMul_BatchNormalization_Fusion",
    "LabelEncoderFusion",
    "ClipQuantRewrite",
    "ReluQuantRewrite",
)
_UNSTOPPABLE = ("RemoveDuplicateCastTransformer", "CastFloat16Transformer", "MemcpyTransformer")


def logged(action: Callable[[], Any]) -> tuple[Any, str]:
    """The result of `action`, and what native code wrote to standard error meanwhile."""
    with tempfile.TemporaryFile() as log:
        kept = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            result = action()
        finally:
            os.dup2(kept, 2)
            os.close(kept)
        log.seek(0)
        return result, log.read().decode(errors="replace").replace("\0", "")


def optimizers_in(log: str) -> list[str]:
    """What `disabled_optimizers` can name, by a verbose session's log. Rules come before what holds them."""
    found = re.findall(r"Applying graph transformer (\w+) on|GraphTransformer (\w+) modified", log)
    names = dict.fromkeys([*RULES, *(new or old for new, old in found)])
    return sorted((name for name in names if name not in _UNSTOPPABLE), key=lambda name: "RuleBased" in name)


def switches(optimizers: list[str], options: Mapping[str, str]) -> list[Switch]:
    """The switches of every provider. If turning off all optimisers cures a fault, each is tried."""
    already = [name for name in options.get("disabled_optimizers", "").split(",") if name]
    finer: list[Switch] = [
        {"options": {"disabled_optimizers": ",".join(dict.fromkeys([*already, *names]))}}
        for names in [*([name] for name in optimizers), *_overlapping(optimizers)]
        if not set(names) <= set(already)
    ]
    finer += [{"options": {"graph_optimization_level": f"ORT_ENABLE_{to}"}} for to in ("EXTENDED", "BASIC")]
    return [
        {"options": {"graph_optimization_level": "ORT_DISABLE_ALL"}, "finer": finer},
        {
            "options": {KEEP_CASTS: "RemoveDuplicateCastTransformer"},
            "name": "keeping RemoveDuplicateCastTransformer from merging the Casts "
            "(no setting turns it off; make the first Cast's result a graph output)",
        },
        {"options": {"session.disable_prepacking": "1"}},
        {"options": {"enable_mem_reuse": "0"}},
        {"options": {"enable_mem_pattern": "0"}},
        {"options": {"intra_op_num_threads": "1"}},
        {"options": {"session.x64quantprecision": "1"}},
    ]


def _overlapping(optimizers: list[str]) -> list[list[str]]:
    """Groups in which one does the rewrite if another is off: LayerNormFusionL1 and L2, and so on."""
    stems = dict.fromkeys(re.sub(r"L\d$", "", name) for name in optimizers)
    groups = [[name for name in optimizers if name.startswith(stem)] for stem in stems]
    groups += [[*group, "SimplifiedLayerNormFusion"] for group in groups if "LayerNormFusionL1" in group]
    return [list(group) for group in dict.fromkeys(map(tuple, groups)) if len(group) > 1]


def with_casts_kept(model: bytes, unoptimised: bytes) -> bytes:
    """`model`, with the values between Casts that RemoveDuplicateCastTransformer drops made outputs.

    That transformer runs at every level and ignores `disabled_optimizers`, but it spares graph outputs.
    `unoptimised` is the graph that the runtime saved with every optimiser off, so a Cast missing from
    it was dropped by this transformer and by no other.
    """
    casts = _casts(model)
    lost = (set(casts) & set(casts.values())) - set(_casts(unoptimised))
    return model + b"".join(field(GRAPH, field(OUTPUT, field(NAME, name))) for name in sorted(lost))


def _casts(model: bytes) -> dict[bytes, bytes]:
    """The operand of each Cast, by its result."""
    nodes = [node for graph in fields(model, GRAPH) for node in fields(graph, NODE)]
    return {
        fields(node, NODE_OUTPUT)[0]: fields(node, NODE_INPUT)[0]
        for node in nodes
        if fields(node, OP_TYPE) == [b"Cast"]
    }
