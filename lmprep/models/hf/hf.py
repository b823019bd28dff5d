"""Gives an `hf` model the files of its own architecture."""

from typing import Any

from torch import Tensor

from lmprep.models.building import FAMILY_KEY
from lmprep.models.hf.networks import outline
from lmprep.models.hf.settings import HfSettings


def to_hugging_face(
    settings: HfSettings, weights: dict[str, Tensor], seq_len: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of `config.json`, and the weights by name. A tied head is not repeated."""
    network = outline(settings.published)
    from transformers.core_model_loading import revert_weight_conversion

    weights = {name.removeprefix(settings.WRAPPER_PREFIX): value for name, value in weights.items()}
    table = network.get_input_embeddings().weight
    rows = next(len(weights[name]) for name, each in network.named_parameters() if each is table)
    config = settings.config_for(rows) | {
        "vocab_size": rows,
        "architectures": [type(network).__name__],
        FAMILY_KEY: settings.family,
    }
    untied = {name: weights[name] for name in weights if name not in network.all_tied_weights_keys}
    # As published: other programs do not know the names that transformers uses in memory.
    stored = revert_weight_conversion(network, untied)
    return config, {name: tensor.contiguous() for name, tensor in stored.items()}


def from_hugging_face(config: dict[str, Any]) -> dict[str, Any] | None:
    """The `[model]` table behind a `config.json`, in its folder; None for any other model."""
    return {"pretrained": "."} if FAMILY_KEY in config else None
