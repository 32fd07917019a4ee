"""Language models as ONNX Runtime's tools write them, with few and random weights."""

import numpy as np
import onnx
import planted
import pytest
from dialects.onnx.graphs import model

import opvet

WIDTH, WORDS = 32, 40
_PRODUCT = "com.microsoft.MatMulNBits<K = 32, N = {}, block_size = 16, accuracy_level = 4>"
DECODER = f"""
g (int64[batch, sequence] input_ids, int64[batch, total_sequence_length] attention_mask,
   float[batch, 1, past_sequence_length, 16] past_key, float[batch, 1, past_sequence_length, 16] past_value)
=> (float[batch, sequence, 40] logits, float[batch, 1, total_sequence_length, 16] present_key,
    float[batch, 1, total_sequence_length, 16] present_value) <int64[1] axis = {{1}}, int64 one = {{1}}> {{
  count = ReduceSum<keepdims = 0>(attention_mask, axis)  less = Sub(count, one)  last = Cast<to = 6>(less)
  shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
  x = com.microsoft.GatherBlockQuantized<block_size = 16>(table, input_ids, table_scales)
  normal = SimplifiedLayerNormalization(x, gamma)
  qkv = {_PRODUCT.format(64)}(normal, w64, scales64)
  mixed, present_key, present_value = com.microsoft.GroupQueryAttention
      <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
      (qkv, "", "", past_key, past_value, last, total, cos, sin)
  hidden = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(mixed, x, gamma)
  logits = {_PRODUCT.format(40)}(hidden, w40, scales40)
}}"""
ENCODER = f"""
g (int32[batch, sequence] input_ids, int32[batch, sequence] attention_mask)
=> (float[batch, sequence, 40] y) {{
  x, lengths = com.microsoft.EmbedLayerNormalization
      (input_ids, "", words, places, "", gamma, beta, attention_mask)
  mixed = com.microsoft.Attention<num_heads = 2>(x, merged, merged_bias, lengths)
  hidden = com.microsoft.SkipLayerNormalization(mixed, x, gamma, beta)
  active = com.microsoft.BiasGelu(hidden, beta)
  y = {_PRODUCT.format(40)}(active, w40, scales40)
}}"""
FUSED = {
    DECODER: (
        "GatherBlockQuantized",
        "SimplifiedLayerNormalization",
        "MatMulNBits",
        "GroupQueryAttention",
        "SkipSimplifiedLayerNormalization",
    ),
    ENCODER: ("EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"),
}


def saved(text, folder):
    rng = np.random.default_rng(0)
    angles = np.arange(1024)[:, None] / 10.0 ** np.arange(8)
    weights = {"cos": np.cos(angles), "sin": np.sin(angles), "merged": rng.normal(0, 0.2, (WIDTH, 3 * WIDTH))}
    shapes = {"gamma": WIDTH, "beta": WIDTH, "merged_bias": 3 * WIDTH, "words": (WORDS, WIDTH)}
    weights |= {name: rng.normal(size=shape) for name, shape in (shapes | {"places": (512, WIDTH)}).items()}
    for name, scales, shape in (
        ("table", "table_scales", (WORDS, 16)),
        *((f"w{n}", f"scales{n}", (n, 2, 8)) for n in (40, 64)),
    ):
        weights |= {
            name: rng.integers(0, 256, shape, np.uint8),
            scales: rng.uniform(0.02, 0.05, (shape[0], 2)),
        }
    proto = model(text, 21, ', "com.microsoft" : 1')
    for name in dict.fromkeys(name for node in proto.graph.node for name in node.input if name in weights):
        values = weights[name] if weights[name].dtype == np.uint8 else np.float32(weights[name])
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("text", FUSED, ids=["decoder", "encoder"])
def test_every_node_is_judged_with_no_inputs_given(text, tmp_path):
    report = opvet.verify(saved(text, tmp_path), out=tmp_path / "run", strict=True)
    assert report.exit_status == 0 and set(FUSED[text]) <= set(report.checked_ops), report.summary


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for ops in FUSED.values() for op in ops])
def test_a_fault_in_one_fused_operator_is_named(op, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_OP", op)
    path = saved(next(text for text, ops in FUSED.items() if op in ops), tmp_path)
    fault = planted.preload(tmp_path, "ort_fused_result_scaled")
    report = opvet.verify(path, out=tmp_path / "run", preload=[fault])
    assert {(finding.verdict, *finding.ops) for finding in report.findings} == {("wrong", op)}, report.summary
