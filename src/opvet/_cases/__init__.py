"""The sweep's test cases. Start at `plan.plan`, which mixes these sources:

- `families`: operators described by hand. `cover` turns the descriptions into cases.
- `borrowed`: calls from PyTorch's and ONNX's own tests, or from a user's model.
- `graphs`: short graphs, for faults of fusion and rewriting.
- `giant`: tensors past 2^31 elements.

`variations` change a valid case from any source. One seed always gives the same cases in the same order,
and `--resume` relies on that. So the order of random draws, and the names that seed them, must not change.
"""
