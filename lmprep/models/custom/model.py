"""A user's own model: a module that maps `input_ids` to logits, or has a `training_loss`."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lmprep.errors import LmprepError, suggest
from lmprep.models.base import IGNORE, LanguageModel, ModelInput, ModelOutput
from lmprep.models.custom.settings import CustomSettings
from lmprep.models.shared.loss import logits_loss
from lmprep.models.shared.wrapping import WrappedModel
from lmprep.models.weights import parameter_count


class CustomModel(WrappedModel):
    may_skip_parameters = True

    def __init__(
        self, settings: CustomSettings, module: nn.Module, vocab_size: int, seq_len: int
    ) -> None:
        super().__init__(module, vocab_size)
        self.settings, self.name, self.seq_len = settings, settings.family, seq_len

    def score(self, rows: ModelInput) -> ModelOutput:
        input_ids, target_ids = rows.input_ids, rows.target_ids
        if not hasattr(self.net, "training_loss"):
            return logits_loss(self.logits(input_ids), target_ids, self.z_loss)
        if self.z_loss:
            raise LmprepError(
                f"guard.z_loss: {self.name} computes its own training_loss; add the term there, "
                "and set this key to 0"
            )
        mean = self.net.training_loss(input_ids, target_ids)  # type: ignore[operator]
        count = (target_ids != IGNORE).sum()
        loss_sum = torch.where(count > 0, mean.float() * count, 0)
        if rows.per_token:  # `training_loss` gives only a mean
            return logits_loss(self.logits(input_ids), target_ids, 0.0)._replace(loss_sum=loss_sum)
        return ModelOutput(loss_sum)

    def logits(self, input_ids: Tensor) -> Tensor:
        if type(self.net).forward is nn.Module.forward:
            raise LmprepError(
                f"model.family: the module from {self.name} has no `forward`; "
                "give it one that maps input_ids to logits"
            )
        result = self.net(input_ids)
        logits = getattr(result, "logits", result)  # as transformers' models return them
        if (
            not isinstance(logits, Tensor)
            or logits.shape[:-1] != input_ids.shape
            or logits.shape[-1] < self.vocab_size
        ):
            got = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise LmprepError(
                f"model.family: the module from {self.name} returned {got}; it must return logits "
                f"of shape {[*input_ids.shape, self.vocab_size]} (rows, positions, vocabulary)"
            )
        return logits

    def decode(self, input_ids: Tensor, cache: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The cache is just the latest tokens, which are read again at every call."""
        context = input_ids if cache is None else torch.cat((cache, input_ids), dim=1)
        context = context[:, -self.seq_len :]
        return self.logits(context)[:, -1], context


def _users_function(settings: CustomSettings) -> Callable[..., Any]:
    try:
        module = importlib.import_module(settings.module)
    except ImportError as error:
        raise LmprepError(
            f"model.family: cannot import {settings.module} ({error}); run lmprep in the folder "
            "that holds it, install it, or add its folder to PYTHONPATH"
        ) from error
    function = getattr(module, settings.function, None)
    if not callable(function):
        names = [name for name, value in vars(module).items() if callable(value)]
        raise LmprepError(
            f"model.family: {getattr(module, '__file__', None) or settings.module} has no function "
            f"{settings.function!r}; {suggest(settings.function, names)}"
        )
    try:
        inspect.signature(function).bind("config", "vocab_size", "seq_len")
    except TypeError as error:
        raise LmprepError(
            f"model.family: {settings.family} must take (config, vocab_size, seq_len): {error}"
        ) from None
    return function


def build(
    settings: CustomSettings, *, vocab_size: int, seq_len: int, eod_id: int | None
) -> LanguageModel:
    module = _users_function(settings)(settings.config(), settings.padded(vocab_size), seq_len)
    if not isinstance(module, nn.Module) or not parameter_count(module):
        raise LmprepError(
            f"model.family: {settings.family} returned a {type(module).__name__}; "
            "it must return a torch.nn.Module that has parameters"
        )
    return CustomModel(settings, module, vocab_size, seq_len)
