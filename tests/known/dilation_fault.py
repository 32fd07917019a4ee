"""A preload by which ONNX Runtime's dilated convolutions come out negated."""

from planted.ort import Graph, Rewrite


@Rewrite
def dilated_negated(graph: Graph) -> None:
    for node in graph.nodes("Conv"):
        if any(each.name == "dilations" and max(each.ints) > 1 for each in node.attribute):
            output, node.output[0] = node.output[0], node.output[0] + "_right"
            graph.add("Neg", node.output[0], output=output)


dilated_negated.install()
