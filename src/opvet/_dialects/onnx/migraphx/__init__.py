"""MIGraphX's programs as ONNX graphs, and back. Nothing here imports MIGraphX.

`binding` records what a script builds and `saved` reads an `.mxr` file, both as `instructions`.
`lowering` turns those into ONNX nodes by the rules in `operators`. `source` goes the other way.
"""
