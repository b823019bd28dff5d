"""Loads the parts of a family that need torch: the files beside its `settings.py`."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from lmprep.models.base import LanguageModel
from lmprep.models.pretrained_weights import fitting_weights
from lmprep.models.registry import FAMILIES, resolve_model, settings_class
from lmprep.models.settings import ModelSettings
from lmprep.models.weights import Weights

FAMILY_KEY = "lmprep_family"  # in an exported config.json, if the architecture does not tell

# (settings, weights, seq_len) -> the contents of `config.json`, and the weights renamed.
Converter = Callable[[Any, Weights, int], tuple[dict[str, Any], Weights]]


def _beside(family: type[ModelSettings], file: str) -> str:
    return f"{family.__module__.removesuffix('.settings')}.{file}"


def build_model(
    settings: ModelSettings, *, vocab_size: int, seq_len: int, eod_id: int | None
) -> LanguageModel:
    """A fresh model, initialised from torch's global random state."""
    build = import_module(_beside(type(settings), "model")).build
    model: LanguageModel = build(settings, vocab_size=vocab_size, seq_len=seq_len, eod_id=eod_id)
    return model


def check_pretrained(
    settings: ModelSettings, recipe_folder: Path, *, vocab_size: int, seq_len: int
) -> None:
    """Refuse weights that do not fit the model, which is built in no memory."""
    with torch.device("meta"):
        model = build_model(settings, vocab_size=vocab_size, seq_len=seq_len, eod_id=0)
    fitting_weights(model, settings, recipe_folder)


def hugging_face_converter(family: type[ModelSettings]) -> Converter | None:
    """`to_hugging_face` of the family's `hf.py`. It has none if transformers has no such model."""
    module = _beside(family, "hf")
    return import_module(module).to_hugging_face if find_spec(module) else None


def hugging_face_settings(config: dict[str, Any], folder: Path) -> ModelSettings:
    """The way back, from a converter's `config.json`. Any other raises ValueError or KeyError."""
    for family in [config[FAMILY_KEY]] if FAMILY_KEY in config else FAMILIES:
        module = _beside(settings_class(family), "hf")
        if find_spec(module) and (table := import_module(module).from_hugging_face(config)):
            return resolve_model({"family": family} | table, folder)
    raise ValueError(f"no family is exported as {config['model_type']}")
