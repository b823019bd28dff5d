"""Text from a trained model."""

import math
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from lmprep.curriculum.accounting.run_folder import ShardPaths
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel
from lmprep.storage.files import StrPath
from lmprep.tokenize.chat.encoder import ChatEncoder
from lmprep.tokenize.chat.template import ChatTemplateError
from lmprep.train.checkpoints import load_model
from lmprep.train.devices.world import join_world
from lmprep.train.evaluation.texts import opening_id


class Sample(TypedDict):
    step: int
    prompt: str
    text: str  # the prompt and what follows it; with `chat`, the reply
    ids: list[int]  # the new tokens


class _Beginning(NamedTuple):
    context: list[int]
    shown: list[int]  # the end of the context that is part of the text
    end_id: int | None = None  # besides the separator
    end_text: str = ""  # ends a turn, in a template that has no token for that


def _begin_document(curriculum: Curriculum, prompt: str) -> _Beginning:
    ids, opening = curriculum.tokenizer().encode(prompt), opening_id(curriculum)
    if opening != curriculum.eod_id or not ids:
        return _Beginning([opening, *ids], ids)
    return _Beginning(ids, ids)  # a prompt may begin anywhere


def _begin_reply(curriculum: Curriculum, prompt: str) -> _Beginning:
    if not prompt:
        raise LmprepError("--chat needs the user's message; give it with --prompt")
    if not curriculum.tokenizer().info.chat_template:
        raise LmprepError(
            "the run's tokenizer has no chat template; leave out --chat, or train on "
            "conversations (`lmprep ingest --chat`)"
        )
    encoder = ChatEncoder(curriculum.tokenizer())
    try:
        context = encoder.prompt_ids([{"role": "user", "content": prompt}])
        end_id = encoder.end_of_turn_id()
    except ChatTemplateError as error:
        raise LmprepError(f"the chat template fails ({error}); leave out --chat") from None
    return _Beginning(context, [], end_id, encoder.template.end_of_turn if end_id is None else "")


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


def drawn_tokens(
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
    chat: bool = False,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    shards: ShardPaths = (),
) -> Sample:
    """Continue `prompt` with a run's latest weights, or a checkpoint's, until the document ends.

    With `chat`, it is a user's message, and the text is the assistant's reply.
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
        begun = (_begin_reply if chat else _begin_document)(curriculum, prompt)
        drawn = drawn_tokens(
            model,
            torch.tensor([begun.context], device=world.device),
            tokenizer.info.vocab_size,
            seed,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
        )
        ends = tokenizer.info.eod_id if tokenizer.info.ends_documents else None, begun.end_id
        ids = list(takewhile(lambda id_: id_ not in ends, islice(drawn, max_tokens)))
    # Decoded together, since a tokenizer may drop the space that begins a text.
    text = tokenizer.decode(begun.shown + ids)
    text = text.partition(begun.end_text)[0] if begun.end_text else text
    return {"step": step, "prompt": prompt, "text": text, "ids": ids}
