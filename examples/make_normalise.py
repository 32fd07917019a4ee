"""Writes normalise.onnx: a small model that ONNX Runtime's graph optimiser gets wrong.

It scores 8 items against each other. The 8×8 scores are then standardised with each row's mean
and variance taken without `keepdims`, so these apply along the columns. ONNX Runtime takes the
pattern for a layer normalisation, and applies them along the rows.
"""

from pathlib import Path

import onnx

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
normalise (float[8, 16] queries, float[16, 8] keys) => (float[8, 8] weights)
<float two = {2}, float epsilon = {0.00001},
 float[8] gain = {1, 2, 1, 2, 1, 2, 1, 2}, float[8] shift = {0, 0, 0, 0, 1, 1, 1, 1}>
{
    scores = MatMul(queries, keys)
    mean = ReduceMean<axes = [-1], keepdims = 0>(scores)
    centred = Sub(scores, mean)
    squares = Pow(centred, two)
    variance = ReduceMean<axes = [-1], keepdims = 0>(squares)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    standard = Div(centred, deviation)
    scaled = Mul(standard, gain)
    shifted = Add(scaled, shift)
    weights = Softmax<axis = -1>(shifted)
}
"""

if __name__ == "__main__":
    model = onnx.parser.parse_model(MODEL)
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_name("normalise.onnx"))
