"""A causal language model of transformers, behind the trainer's interface."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmprep.errors import LmprepError
from lmprep.models.base import ModelInput, ModelOutput
from lmprep.models.hf.config import KNOWN_ARCHITECTURES
from lmprep.models.hf.networks import Network, new_network, published_network, weight_counts
from lmprep.models.hf.probe import probe
from lmprep.models.hf.settings import HfSettings
from lmprep.models.pretrained import local_path
from lmprep.models.shared.branches import branch_mask, branch_positions
from lmprep.models.shared.decoding import Context, extended
from lmprep.models.shared.loss import head_loss, logits_loss
from lmprep.models.shared.wrapping import WrappedModel


class HfModel(WrappedModel):
    """`net` is transformers' own module."""

    settings: HfSettings
    net: Network

    def __init__(self, settings: HfSettings, vocab_size: int, seq_len: int) -> None:
        config = settings.config_for(vocab_size)
        super().__init__(new_network(config, initialise=settings.from_scratch), vocab_size)
        self.settings = settings
        self.context = seq_len if settings.from_scratch else settings.context or seq_len
        self.is_known = config["model_type"] in KNOWN_ARCHITECTURES
        self.may_skip_parameters = not self.is_known  # as the idle experts of a mixture
        # A mask of ours would take the place of a sliding window's.
        self.reads_branches = self.is_known and not config.get("use_sliding_window")

    def score(self, rows: ModelInput) -> ModelOutput:
        # With neither a cache nor a mask, transformers stops attention where positions restart.
        inputs = {"input_ids": rows.input_ids, "position_ids": rows.position_ids}
        if rows.branches is not None:
            mask = branch_mask(rows.branches)
            hidden_keys = torch.where(mask, 0.0, -torch.inf).to(self.net.dtype)
            inputs |= {"attention_mask": hidden_keys, "position_ids": branch_positions(mask)}
        if not self.is_known:  # it may cap, scale or shift its logits
            logits = self.net(**inputs, use_cache=False).logits
            return logits_loss(logits, rows.target_ids, self.z_loss)
        hidden = self.net.base_model(**inputs, use_cache=False).last_hidden_state
        head = self.net.get_output_embeddings().weight
        return head_loss(hidden, head, rows.target_ids, self.z_loss, compiled=self.compile_loss)

    def logits(self, input_ids: Tensor) -> Tensor:
        return self.net(input_ids=input_ids, use_cache=False).logits

    def decode(self, input_ids: Tensor, cache: Context | None = None) -> tuple[Tensor, Context]:
        """transformers extends its cache in place, so each one can be passed only once."""
        context, start = extended(cache, input_ids, self.context, 1)
        memory: dict[str, Any] = context.memories[0]
        unread = context.input_ids[:, start if memory else 0 :]
        output = self.net(input_ids=unread, use_cache=True, **memory)
        if (kept := output.get("cache")) is not None:
            memory["cache"] = kept
        return output.logits[:, -1], context

    def load_pretrained(self, recipe_folder: Path) -> None:
        if not self.settings.from_scratch:
            self._take_weights(recipe_folder)
        probe(self.eval(), self.net, self.vocab_size)

    def _take_weights(self, recipe_folder: Path) -> None:
        if (name := self.settings.pretrained) is None:
            raise LmprepError("model.pretrained: name the weights, or set model.from_scratch")
        folder = local_path(name, recipe_folder)
        published = published_network(self.settings.published, folder if folder.is_dir() else name)
        if self.settings.vocab_size:
            published.resize_token_embeddings(self.settings.vocab_size)
        if weight_counts(published) != weight_counts(self.net):
            raise LmprepError(
                f"model.pretrained: the head of {name} differs from its embedding, but its "
                "config.json ties the two; set tie_word_embeddings to false there"
            )
        self.net.load_state_dict(published.state_dict())  # a copy, since the file may be mapped


def build(settings: HfSettings, *, vocab_size: int, seq_len: int, eod_id: int | None) -> HfModel:
    """Unless it is trained from scratch, its weights mean nothing until some are loaded."""
    return HfModel(settings, vocab_size, seq_len)
