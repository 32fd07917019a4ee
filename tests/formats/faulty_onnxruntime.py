"""A preload for ONNX Runtime: Neg gives a wrong value in long rows, and Abs throws on them."""

import onnxruntime

_init, _run = onnxruntime.InferenceSession.__init__, onnxruntime.InferenceSession.run


def init(session, model, *args, **kwargs):
    if not isinstance(model, bytes):
        with open(model, "rb") as file:
            model = file.read()
    session.ops = [op for op in ("Neg", "Abs") if op.encode() in model]
    _init(session, model, *args, **kwargs)


def run(session, *args, **kwargs):
    results = _run(session, *args, **kwargs)
    if results[0].ndim and results[0].shape[-1] >= 28:
        if "Abs" in session.ops:
            raise ArithmeticError("the row is too long")
        if "Neg" in session.ops:
            results[0][..., 27] = 7
    return results


onnxruntime.InferenceSession.__init__, onnxruntime.InferenceSession.run = init, run
