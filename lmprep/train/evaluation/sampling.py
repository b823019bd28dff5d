"""Text from a trained model."""

import math
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any, TypedDict

import torch
from torch import Tensor

from lmprep.curriculum.accounting.run_folder import ShardPaths
from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel
from lmprep.storage.files import StrPath
from lmprep.train.checkpoints import load_model
from lmprep.train.devices.world import join_world
from lmprep.train.evaluation.texts import opening_id


class Sample(TypedDict):
    step: int
    prompt: str
    text: str  # the prompt and what follows it
    ids: list[int]  # the new tokens


def next_token_odds(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """The probability of drawing each id: temperature first, then top-k, then top-p."""
    if not logits.max().isfinite():
        raise LmprepError(
            "the model's output is not finite, so its training has diverged; "
            "name an earlier checkpoint from the run's checkpoints folder"
        )
    ranked, order = logits.double().sort(descending=True, stable=True)
    ranked = ranked[: top_k if temperature else 1]
    odds = ((ranked - ranked[0]) / (temperature or 1)).softmax(0)
    if top_p < 1:
        odds = odds[odds.cumsum(0) - odds < top_p]
    return odds.new_zeros(len(logits)).scatter_(0, order[: len(odds)], odds / odds.sum())


def _continuation(
    model: LanguageModel,
    context: Tensor,
    vocab_size: int,
    seed: int,
    **shape: Any,
) -> Iterator[int]:
    """Endless. Drawn on the CPU, so that a seed means the same on every device."""
    generator, cache = torch.Generator().manual_seed(seed), None
    while True:
        logits, cache = model.decode(context, cache)
        odds = next_token_odds(logits[0, :vocab_size].cpu(), **shape)
        token = torch.multinomial(odds, 1, generator=generator)
        yield int(token)
        context = token[None].to(context.device)


def _check(tokens: int, temperature: float, top_k: int | None, top_p: float, seed: int) -> None:
    for holds, rule in (
        (tokens >= 1, f"--max-tokens must be at least 1, not {tokens}"),
        (0 <= temperature < math.inf, f"--temperature must be 0 or more, not {temperature}"),
        (top_k is None or top_k >= 1, f"--top-k must be at least 1, not {top_k}"),
        (0 < top_p <= 1, f"--top-p must be above 0 and at most 1, not {top_p}"),
        (0 <= seed < 2**63, f"--seed must be from 0 to 2^63 - 1, not {seed}"),
    ):
        if not holds:
            raise LmprepError(rule)


def sample(
    run: StrPath,
    *,
    prompt: str = "",
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    shards: ShardPaths = (),
) -> Sample:
    """Continue `prompt` with a run's latest weights, or a checkpoint's, until the document ends.

    A `temperature` of 0 always takes the likeliest token. The same `seed` gives the same text.
    """
    _check(max_tokens, temperature, top_k, top_p, seed)
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise LmprepError("--prompt is not valid UTF-8; check the terminal's encoding") from None
    with join_world(device) as world, torch.no_grad():
        model, curriculum, step = load_model(run, world.device, shards)
        tokenizer = curriculum.tokenizer()
        context = prompt_ids = tokenizer.encode(prompt)
        opening = opening_id(curriculum)
        if opening != tokenizer.info.eod_id or not prompt_ids:  # a prompt may begin anywhere
            context = [opening, *prompt_ids]
        drawn = _continuation(
            model,
            torch.tensor([context], device=world.device),
            tokenizer.info.vocab_size,
            seed,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
        )
        ids = list(takewhile(lambda id_: id_ != tokenizer.info.eod_id, islice(drawn, max_tokens)))
    # Decoded together, since a tokenizer may drop the space that begins a text.
    return {"step": step, "prompt": prompt, "text": tokenizer.decode(prompt_ids + ids), "ids": ids}
