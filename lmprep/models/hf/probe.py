"""Tries a model of transformers on a few tokens, before any time goes into training it."""

from typing import Any

import torch

from lmprep.errors import LmprepError
from lmprep.models.base import IGNORE, LanguageModel

LENGTH = 6  # of each of two documents
# In nats. Sums in another order round differently, but the same sums must give the same result.
ROUNDING, LEAK = 2e-2, 1e-4


@torch.no_grad()
def probe(model: LanguageModel, network: Any, vocab_size: int) -> None:
    """Refuse a `model` whose loss is not its `network`'s own, or that lets documents mix."""
    ids = torch.randint(vocab_size, (2, 2 * LENGTH), generator=torch.Generator().manual_seed(0))
    ids[1, LENGTH:] = ids[0, LENGTH:]  # one document, after two different ones
    targets = torch.cat((ids[:, 1:], torch.full((2, 1), IGNORE)), dim=1)
    positions = torch.arange(LENGTH).repeat(2, 2)

    def refuse(reason: str) -> LmprepError:
        return LmprepError(
            f"model.pretrained: the architecture {network.config.model_type!r} fails the probe, "
            f"as {reason}. Llama, Qwen and NeoX models are supported; to train this one, wrap it "
            'as your own model, with family = "package.module:build"'
        )

    try:
        ours = model(ids, targets).loss_sum / (targets != IGNORE).sum()
        theirs = network(input_ids=ids, labels=ids, use_cache=False).loss
        packed = model(ids, targets, position_ids=positions, per_token=True).token_losses
        alone = model(ids[:, LENGTH:], targets[:, LENGTH:], per_token=True).token_losses
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise refuse(f"it cannot score rows of ids ({error})") from error
    if not (ours - theirs).abs() <= ROUNDING:
        raise refuse(f"its own loss is {theirs:.4f}, and that of its next tokens {ours:.4f}")
    first, second = packed[:, LENGTH:]
    if (first - second).abs().max() > LEAK or (first - alone[0]).abs().max() > ROUNDING:
        raise refuse("it reads a document differently after another one than alone")
