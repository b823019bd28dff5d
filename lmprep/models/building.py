"""Makes the model that a recipe names."""

import importlib

from lmprep.models.base import LanguageModel
from lmprep.models.custom.settings import CustomSettings
from lmprep.models.settings import ModelSettings


def build_model(
    settings: ModelSettings, *, vocab_size: int, seq_len: int, eod_id: int | None
) -> LanguageModel:
    """A fresh model, initialised from torch's global random state."""
    family = "custom" if isinstance(settings, CustomSettings) else settings.family
    build = importlib.import_module(f"lmprep.models.{family}.model").build
    model: LanguageModel = build(settings, vocab_size=vocab_size, seq_len=seq_len, eod_id=eod_id)
    return model
