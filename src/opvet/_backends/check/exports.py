"""The results of an exporter: what the graph that it wrote gives in the reference."""

from __future__ import annotations

from dataclasses import replace

from ..._dialects import dialect
from ..._errors import InvalidProgram, NoReference
from ..._program import Program, dtypes
from .. import Reply, ReplyStatus


def exported_graph(reply: Reply) -> Program:
    """The graph in the reply of a backend that `exports`. Raises InvalidProgram."""
    import onnx

    from ..._dialects.onnx import from_proto

    model, *inputs = reply.results
    return from_proto(
        onnx.load_from_string(model.tobytes()), {f"input_{at}": x for at, x in enumerate(inputs)}
    )


def evaluated(reply: Reply) -> Reply:
    """The reply, with results in place of the graph. An invalid graph is declined, as runtimes do."""
    try:
        graph = exported_graph(reply)
        values = dialect(graph.dialect).evaluate(graph).values
    except InvalidProgram as error:
        return Reply(ReplyStatus.DECLINED, f"the exported graph is invalid: {error}")
    except NoReference as error:
        return Reply(ReplyStatus.DECLINED, f"the exported graph has no reference: {error}")
    return replace(
        reply, results=[dtypes.convert(values[name].data, values[name].dtype) for name in graph.outputs]
    )
