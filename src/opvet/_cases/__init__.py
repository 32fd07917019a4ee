"""The sweep's test cases. Start at `plan.plan`, which mixes these sources:

- `families`: operators described by hand. `cover` turns the descriptions into cases.
- `borrowed`: calls from PyTorch's and ONNX's own tests, or from a user's model.
- `graphs`: short graphs, for faults of fusion and rewriting.
- `giant`: tensors past 2^31 elements.

`design` chooses the conditions of most cases, so that each meets new pairs of them; `factors` lists what it
chooses among, and `conditions` measures the result. `variations` change a valid case from any source.

One seed always gives the same cases in the same order. `--resume` and `merge` rely on that, so they refuse a
journal that other code in this package planned: see `plan.fingerprint`.
"""
