"""Makes inputs for a model of Hugging Face's `transformers`, from its configuration and its tokenizer."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...._backends.worker.user_model import Arguments
from ...._errors import UsageError

_TEXTS = (
    "The ferry left at 7:45, and Maria watched the harbour lights fade behind the rain. ",
    "How many litres of water does a field of wheat need in July? Nobody on the farm knew. ",
    "Open the valve slowly; if the pressure stays above 3 bar, call the engineer. ",
)
_TOKENS = 16
_AUDIO_SAMPLES = 8000


def is_pretrained(model: Any) -> bool:
    return hasattr(model, "main_input_name") and hasattr(getattr(model, "config", None), "get_text_config")


def extents(model: Any) -> dict[str, int]:
    """The model's dynamic axes, with the sizes that they get unless the user gives others."""
    main, found = model.main_input_name, {"batch": 1}
    # Without a token for padding, a classifier of sequences takes only one.
    single = "SequenceClassification" in type(model).__name__
    if main == "input_ids" and not (single and getattr(model.config, "pad_token_id", None) is None):
        found["batch"] = 2
    return found | ({"sequence": _TOKENS} if main == "input_ids" or _decodes(model) else {})


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _decodes(model: Any) -> bool:
    return bool(model.config.is_encoder_decoder) and _takes(model, "decoder_input_ids")


def make(model: Any, dims: Mapping[str, int], seed: int) -> Arguments:
    """Tokens of real text if the folder has a tokenizer, and random values otherwise. Raises UsageError."""
    config, main, sizes = model.config, model.main_input_name, extents(model)
    if unknown := dims.keys() - sizes.keys():
        raise UsageError(f"The model has no dynamic extent {min(unknown)!r}. It has: {', '.join(sizes)}.")
    sizes |= dims
    batch, random = sizes["batch"], torch.Generator().manual_seed(seed)

    def floats(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, generator=random).to(model.dtype)

    made: dict[str, torch.Tensor] = {}
    if main == "input_ids":
        made[main] = _tokens(model, batch, sizes["sequence"], random)
        if _takes(model, "attention_mask"):
            made["attention_mask"] = mask = torch.ones_like(made[main])
            mask[1:][-1:, sizes["sequence"] - sizes["sequence"] // 4 :] = 0
    if main == "pixel_values" or (hasattr(model, "get_text_features") and _takes(model, "pixel_values")):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", None) or 224
        made["pixel_values"] = floats(
            getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)
        )
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        made[main] = floats(config.num_mel_bins, 2 * getattr(config, "max_source_positions", 50))
    elif main == "input_values":
        made[main] = floats(_AUDIO_SAMPLES)
    if main not in made:
        raise UsageError(f"opvet cannot make this model's input {main!r}. Give it with --inputs FILE.npz.")
    if _decodes(model):
        made["decoder_input_ids"] = _tokens(model, batch, sizes["sequence"], random)
    return Arguments((), made)


def _tokens(model: Any, batch: int, length: int, random: torch.Generator) -> torch.Tensor:
    words, folder = model.config.get_text_config().vocab_size, Path(model.name_or_path)
    if model.name_or_path and any(folder.glob("tokenizer*")):
        with contextlib.suppress(Exception):  # it may need a package that is missing, or code of its own
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            order = torch.randperm(len(_TEXTS), generator=random).tolist() * (batch + length)
            texts = ["".join(_TEXTS[at] for at in order[row : row + length]) for row in range(batch)]
            ids = tokenizer(texts, truncation=True, max_length=length)["input_ids"]
            return torch.tensor(ids).view(batch, length) % words
    return torch.randint(words, (batch, length), generator=random)
