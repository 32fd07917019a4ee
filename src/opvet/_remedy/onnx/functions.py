"""An operator replaced by the function body that ONNX itself defines it by."""

from __future__ import annotations

import onnx

from ..._dialects.onnx import elements, reading, writing
from ..._program import dtypes
from .draft import Draft, Term, remedy, require

# Their bodies overflow in an exponential, or take a variance as the difference of two means.
_UNSTABLE = frozenset(
    [
        "GroupNormalization",
        "LayerNormalization",
        "MeanVarianceNormalization",
        "Mish",
        "ReduceLogSumExp",
        "Softplus",
    ]
)


def _body(draft: Draft, call: onnx.NodeProto) -> onnx.FunctionProto:
    stated = onnx.defs.get_schema(call.op_type, draft.opset)
    plain, dependent = stated.function_opset_versions, stated.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions = [version for version in (*plain, *dependent) if version <= draft.opset]
    require(versions)
    if max(versions) in plain:
        data = stated.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    else:
        types = [
            onnx.helper.make_tensor_type_proto(elements.code_of(x.dtype), x.shape) if x else onnx.TypeProto()
            for x in draft.inputs[: len(call.input)]
        ]
        data = stated.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions), call.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    require(data)
    return onnx.FunctionProto.FromString(data)


def _bind(node: onnx.NodeProto, given: dict[str, onnx.AttributeProto]) -> None:
    """Give a body's node the caller's attributes, where it refers to them."""
    for attribute in [each for each in node.attribute if each.ref_attr_name]:
        name, value = attribute.name, given.get(attribute.ref_attr_name)
        if value is None or not value.type:
            node.attribute.remove(attribute)
        else:
            attribute.CopyFrom(value)
            attribute.name = name


def _inlined(draft: Draft) -> list[Term]:
    opsets, call = draft.program.opsets, onnx.NodeProto()
    require(draft.signature and draft.node.op not in _UNSTABLE)
    writing.write_node(call, draft.node, opsets)
    body = _body(draft, call)
    given = {
        key: each.default_value
        for key, each in onnx.defs.get_schema(call.op_type, draft.opset).attributes.items()
    }
    given.update((attribute.name, attribute) for attribute in call.attribute)
    names = {"": "", **dict.fromkeys(body.input, ""), **dict(zip(body.input, call.input, strict=False))}
    for proto in body.node:
        _bind(proto, given)
        proto.input[:] = [names[name] for name in proto.input]
        if proto.op_type == "Constant":
            values = reading.constant_value(*list(reading.read_node(proto, opsets).args.items())[-1])
            names[proto.output[0]] = draft.constant(values, dtypes.name_of(values.dtype)).name
            continue
        names.update((name, next(draft.names)) for name in proto.output if name)
        proto.output[:] = [names[name] for name in proto.output]
        node = reading.read_node(proto, opsets)
        require(not any(reading.subgraphs(attribute) for attribute in proto.attribute))
        draft.nodes.append(node)
    return [Term(draft, names.get(name, ""), "") for name in body.output]


REMEDIES = (remedy("use ONNX's own definition", 17, _inlined),)
