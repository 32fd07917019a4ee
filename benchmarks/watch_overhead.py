"""What `opvet watch` costs greedy generation with distilgpt2, and whether it raises an alarm.

    python benchmarks/watch_overhead.py --device cuda                 # transformers' `generate`
    python benchmarks/watch_overhead.py --device cuda --model random  # the same, with no download
    python benchmarks/watch_overhead.py --device cuda --model bare    # the architecture in plain PyTorch

The same script is run plainly and then watched. It times a first generation, repeats of it, and then
generations from ever longer prompts, in which no step's shapes have been seen before.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS, WIDTH, HEADS, WORDS, POSITIONS = 6, 768, 12, 50257, 1024
TEXT = "A backend returns a tensor of the right shape, raises nothing, and the numbers are wrong. "


def own_model(device, dtype):
    """With none of transformers' Python round each call, this is the harder test of the cost."""
    import torch
    import torch.nn.functional as F

    def weights(*shape):  # about as large as the trained ones
        return (0.1 * torch.randn(shape, device=device)).to(dtype)

    def norm(x, weight, bias):
        return F.layer_norm(x, (WIDTH,), weight, bias)

    def dense(x, weight, bias):
        return torch.addmm(bias, x.view(-1, x.shape[-1]), weight).view(1, -1, weight.shape[1])

    sizes = ((WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH))
    layers = [[(weights(*size), weights(size[1])) for size in sizes] for _ in range(LAYERS)]
    words, places = weights(WORDS, WIDTH), weights(POSITIONS, WIDTH)
    scale = weights(WIDTH) + 0.2, weights(WIDTH)

    def step(new, start, cache):
        positions = torch.arange(start, start + new.shape[1], device=device)
        x = F.embedding(new, words) + F.embedding(positions, places)
        for number, (attend, mix, widen, narrow) in enumerate(layers):
            parts = dense(norm(x, *scale), *attend).split(WIDTH, 2)
            query, *pair = (part.view(1, -1, HEADS, WIDTH // HEADS).transpose(1, 2) for part in parts)
            if start:
                pair = [torch.cat(both, 2) for both in zip(cache[number], pair, strict=True)]
            cache[number] = pair
            y = F.scaled_dot_product_attention(query, *pair, is_causal=not start)
            x = x + dense(y.transpose(1, 2).reshape(1, -1, WIDTH), *mix)
            y = dense(norm(x, *scale), *widen)
            x = x + dense(0.5 * y * (1 + torch.tanh(0.7978846 * (y + 0.044715 * y.pow(3)))), *narrow)
        return F.linear(norm(x, *scale)[:, -1], words).argmax(-1, keepdim=True)

    @torch.no_grad()
    def generate(length, tokens):
        text = new = torch.arange(length, device=device).unsqueeze(0) * 37
        cache = {}
        for _ in range(tokens):
            new = step(new, text.shape[1] - new.shape[1], cache)
            text = torch.cat([text, new], 1)
        return text

    return generate


def library_model(device, dtype, trained):
    import torch
    import transformers

    if trained:
        name = "distilbert/distilgpt2"
        model = transformers.GPT2LMHeadModel.from_pretrained(name)
        prompt = transformers.AutoTokenizer.from_pretrained(name)(TEXT * 45, return_tensors="pt").input_ids
    else:
        with torch.device(device):
            model = transformers.GPT2LMHeadModel(
                transformers.GPT2Config(n_layer=LAYERS, initializer_range=0.1)
            )
        prompt = torch.arange(1, POSITIONS).unsqueeze(0) * 37
    model, prompt = model.to(device, dtype).eval(), prompt.to(device)

    def generate(length, tokens):
        given = prompt[:, :length]
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(given, attention_mask=torch.ones_like(given), pad_token_id=0, **lengths)

    return generate


def measure(args):
    import torch

    torch.manual_seed(0)
    where = args.device, getattr(torch, args.dtype)
    generate = own_model(*where) if args.model == "bare" else library_model(*where, args.model == "trained")
    texts = []

    def timed(length):
        began = clock()
        texts.append(generate(length, args.tokens).tolist())
        return (clock() - began) / args.tokens * 1e3

    clock = time.process_time if args.cpu_time else time.perf_counter
    times = {
        "first": [timed(8)],
        "warm": [timed(8) for _ in range(args.repeats)],
        "new shapes": [timed(8 + turn * args.tokens) for turn in (1, 2, 3)],
    }
    args.measure.write_text(json.dumps({"times": times, "texts": texts}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--model", choices=["trained", "random", "bare"], default="trained")
    parser.add_argument("--tokens", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--cpu-time", action="store_true", help="the script's CPU time, for a busy machine")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        # Run by its path, it would have transformers take `benchmarks/kernels` for the package of that name.
        sys.path[:] = [each for each in sys.path if Path(each) != Path(__file__).resolve().parent]
        return measure(args)
    with tempfile.TemporaryDirectory() as folder:
        runs = []
        for prefix in ([], ["-m", "opvet", "watch", "--out", f"{folder}/run"]):
            result = Path(folder, f"{len(runs)}.json")
            command = [sys.executable, *prefix, __file__, *sys.argv[1:], "--measure", str(result)]
            status = subprocess.run(command).returncode
            runs.append(json.loads(result.read_text()))
    plain, watched = runs
    print(f"\n{'ms a token':<12}{'plain':>8}{'watched':>9}{'ratio':>7}{'worst':>7}")
    for name, times in watched["times"].items():
        before, after = statistics.mean(plain["times"][name]), statistics.mean(times)
        print(f"{name:<12}{before:8.2f}{after:9.2f}{after / before:7.2f}{max(times) / before:7.2f}")
    print(f"Same tokens: {plain['texts'] == watched['texts']}. Exit status of watch: {status}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
