"""Optimizer and schedule settings for whatever a recipe leaves out. Each family has its own."""

from lmprep.models.settings import ModelSettings, RecipeTables


def training_defaults(
    model: ModelSettings, optimizer_name: str | None, *, steps: int, batch_tokens: int
) -> RecipeTables:
    return model.training_defaults(optimizer_name, steps=steps, batch_tokens=batch_tokens)
