#!/bin/sh
# Write the samples with the opvet whose source is in $1, into the new folder $2.
# `frozen` holds those of commit ca79944. Never write them again: add a folder for a later release.
# The preloads are named as modules, so that the files hold no path of the machine.
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$1:$here:$here/.."
XDG_STATE_HOME=$(mktemp -d) && export XDG_STATE_HOME
mkdir "$2" && cd "$2" && cp "$here/model.py" . || exit 2
opvet() { python -m opvet "$@"; }
sweep="sweep -b onnxruntime --ops Neg,Abs --dtypes float32 --cases 12 --preload faulty_onnxruntime"

opvet verify model.py -b torch:cpu --preload faulty_torch --out aten
opvet guard aten -o guards.py --out scratch
opvet $sweep --out onnx
opvet $sweep --shard 1/2 --out shards/1
opvet $sweep --shard 2/2 --out shards/2
opvet replay aten -b torch:cpu --preload faulty_torch --write-known known.toml --out scratch
opvet replay onnx -b onnxruntime --preload faulty_onnxruntime --write-known known.toml --out scratch

# No command reads these.
rm -rf model.py scratch __pycache__ "$XDG_STATE_HOME"
find . \( -name report.html -o -name issue.md -o -name .journal.lock \) -delete
