"""`forward` of every family against plain cross-entropy: ignored targets, positions, each loss."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lmprep.errors import LmprepError
from lmprep.models.base import IGNORE
from lmprep.models.registry import FAMILIES
from tests.models.helpers import close, gradients, random_ids, toy_model

OWN = [f"{__name__}:Bigram", f"{__name__}:BigramWithLoss"]
each_family = pytest.mark.parametrize("family", [*FAMILIES, *OWN])


class Bigram(nn.Module):
    def __init__(self, config, vocab_size, seq_len):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, input_ids):
        return self.table(input_ids)


class BigramWithLoss(Bigram):
    def training_loss(self, input_ids, target_ids):
        return F.cross_entropy(self(input_ids).mT, target_ids)


def plain_losses(model, inputs, targets):
    return F.cross_entropy(model.logits(inputs).mT, targets, reduction="none")


def with_gaps(targets):
    """Rows that ignore their start, their middle and end, every other target, and everything."""
    targets = targets.clone()
    targets[0, :7] = targets[1, 3:9] = targets[1, 15:] = targets[2, ::2] = targets[3] = IGNORE
    return targets


@each_family
def test_any_target_can_be_ignored_and_each_has_its_own_loss(family):
    model, ids = toy_model(family), random_ids(4, 21)
    inputs, targets = ids[:, :-1], with_gaps(ids[:, 1:])
    expected = plain_losses(model, inputs, targets)
    output = model(inputs, targets, per_token=True)
    close(output.token_losses, expected)
    assert not output.token_losses.requires_grad
    assert output.loss_sum.item() == pytest.approx(expected.sum().item())
    weights = list(model.parameters())  # some learn only from `extra_sum`
    got = torch.autograd.grad(output.loss_sum, weights, allow_unused=True)
    close(got, torch.autograd.grad(expected.sum(), weights, allow_unused=True), 1e-7)
    unasked = model(inputs, targets)
    assert (unasked.loss_sum, unasked.token_losses) == (output.loss_sum, None)


@each_family
def test_positions_are_refused_unless_the_settings_promise_to_keep_documents_apart(family):
    model, ids, positions = toy_model(family), random_ids(1, 6), torch.tensor([[0, 1, 2, 0, 1, 2]])
    if model.settings.stops_at_documents:
        losses = model(ids, ids, position_ids=positions, per_token=True).token_losses
        close(losses[:, 3:], plain_losses(model, ids[:, 3:], ids[:, 3:]))
    else:
        with pytest.raises(LmprepError, match=f"model.family: {family} .*position_ids"):
            model(ids, ids, position_ids=positions)


@settings(max_examples=15, deadline=None)
@given(st.lists(st.sets(st.integers(1, 19)), min_size=4, max_size=4), st.sampled_from([1, 2]))
def test_gpt_scores_and_learns_a_packed_document_as_if_alone(starts, kv_heads):
    model, ids = toy_model("gpt", kv_heads=kv_heads), random_ids(4, 21)
    inputs, targets = ids[:, :-1], with_gaps(ids[:, 1:])
    positions, alone = [], []
    for row, cuts in enumerate(starts):
        for span in torch.arange(20).tensor_split(sorted(cuts)):
            positions += range(len(span))
            alone.append(plain_losses(model, inputs[row, span][None], targets[row, span][None]))
    expected = torch.cat(alone, dim=1).view(4, 20)
    output = model(
        inputs, targets, position_ids=torch.tensor(positions).view(4, 20), per_token=True
    )
    close(output.token_losses, expected)
    close(gradients(model, output.loss_sum), gradients(model, expected.sum()), 1e-7)


def test_given_positions_no_id_ends_a_document():
    ids, positions = random_ids(1, 8), torch.arange(8)[None]
    ids[0, 3] = 256
    restarting = toy_model("gpt", restart_at_documents=True)
    output = restarting(ids, ids, position_ids=positions, per_token=True)
    close(output.token_losses, plain_losses(toy_model("gpt"), ids, ids))


def test_a_carried_state_has_read_the_inputs_whose_targets_were_ignored():
    model, ids = toy_model("trident"), random_ids(4, 20)
    fresh = model.initial_state(4, ids.device)
    close(model(ids, with_gaps(ids), fresh).state, model(ids, ids, fresh).state)
