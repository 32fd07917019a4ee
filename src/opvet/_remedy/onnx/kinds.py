"""Groups of operators that remedies treat alike."""

COMPARISONS = frozenset(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"])

ELEMENTWISE = COMPARISONS | frozenset(
    """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    Ceil Celu Clip Cos Cosh Div Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Max
    Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
    """.split()  # noqa: SIM905
)
"""Each result depends on the operands at its own place, after broadcasting."""

MOVES = frozenset(
    """
    Compress Concat DepthToSpace Expand Gather GatherElements GatherND MaxUnpool OneHot Pad ReverseSequence
    ScatterElements ScatterND Slice SpaceToDepth Tile Transpose Trilu Where
    """.split()  # noqa: SIM905
)
"""Each result is zero, or a copy of an element of an operand; for a scatter, if it has no reduction."""

REDUCTIONS = frozenset(
    f"Reduce{what}"
    for what in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
POOLS = frozenset(["AveragePool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "LpPool", "MaxPool"])
SOFTMAXES = frozenset(["Hardmax", "LogSoftmax", "Softmax"])
