import numpy as np

from opvet._dialects import dialect
from opvet._errors import InvalidProgram
from opvet._program import Node, Program, Ref, Tensor, edits
from opvet._program.resize import resized


def call(op, inputs, **attributes):
    node = Node(op, {**{name: Ref(name) for name in inputs}, **attributes}, ("y",))
    return Program("aten" if op.startswith("aten.") else "onnx", inputs, (node,), ("y",), {"": 18})


def floats(*shape):
    return Tensor(shape, "float32")


def first_valid(proposals):
    for program in proposals:
        try:
            dialect(program.dialect).evaluate(program)
        except InvalidProgram:
            continue
        return program
    raise AssertionError("no proposal is valid")


def shapes(program):
    return [tensor.shape for tensor in program.inputs.values()]


def test_the_inner_extent_of_a_product_grows_in_both_operands():
    program = call("aten.mm", {"self": floats(5, 5), "mat2": floats(5, 5)})
    assert shapes(first_valid(resized(program, "self", 1, 2049))) == [(5, 2049), (2049, 5)]


def test_groups_follow_the_channels_of_a_depthwise_convolution():
    program = call("Conv", {"X": floats(1, 8, 5, 5), "W": floats(8, 1, 3, 3), "B": floats(8)}, group=8)
    smaller = first_valid(resized(program, "X", 1, 3))
    assert shapes(smaller) == [(1, 3, 5, 5), (3, 1, 3, 3), (3,)]
    assert smaller.nodes[0].args["group"] == 3


def test_a_shape_operand_follows():
    program = call("Reshape", {"data": floats(7, 6), "shape": Tensor.of([7, 2, 3], constant=True)})
    assert first_valid(resized(program, "data", 0, 4)).inputs["shape"].values.tolist() == [4, 2, 3]


def test_values_are_cropped_or_tiled_and_indices_stay_in_range():
    program = call("Gather", {"data": Tensor.of(np.arange(6.0)), "indices": Tensor.of([5, -6])})
    smaller, larger = (first_valid(resized(program, "data", 0, extent)) for extent in (2, 8))
    assert [tensor.values.tolist() for tensor in smaller.inputs.values()] == [[0, 1], [1, -2]]
    assert larger.inputs["data"].values.tolist() == [0, 1, 2, 3, 4, 5, 0, 1]


def test_lists_of_attributes_lose_a_dropped_axis():
    program = call("MaxPool", {"X": floats(1, 1, 1, 6)}, kernel_shape=(1, 3), pads=(0, 1, 0, 2))
    node = first_valid(edits.without_axis(program, 2)).nodes[0]
    assert (node.args["kernel_shape"], node.args["pads"]) == ((3,), (1, 2))
