import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lmprep.errors import LmprepError
from lmprep.models.base import IGNORE
from lmprep.models.registry import resolve_model
from lmprep.models.trident.patches import find_patches
from tests.models.helpers import (
    attend,
    close,
    fresh_model,
    gradients,
    random_ids,
    rms,
    toy_model,
)

EOD = 256


def text(rows, positions, seed=1):
    ids = random_ids(rows, positions, seed)
    ids[:, 5::17] = EOD
    return ids


def mlp(layer, x):
    return layer.down(F.gelu(layer.up(rms(x, layer.norm))))


def plain_summary(model, codes, surprise, memories):
    """One patch, newest symbol first, through the core. Gives its summary and its rounds."""
    settings, heads = model.settings, model.settings.heads
    empty = [torch.zeros_like(codes[0])] * (settings.max_patch_bytes - len(codes))
    u = model.patch_in(torch.cat(codes + empty))
    for number, block in enumerate(model.core):
        y = rms(u, block.norm)
        q, k, v = (layer(y).view(heads, -1) for layer in (block.q, block.k, block.v))
        q, k = q / q.norm(dim=-1, keepdim=True), k / k.norm(dim=-1, keepdim=True)
        gate = (block.retention(y) + block.retention_bias).sigmoid()
        keep = settings.min_retention + (1 - settings.min_retention) * gate
        memories[number] = keep[:, None, None] * memories[number] + k[:, :, None] * v[:, None]
        read = torch.einsum("hkv,hk->hv", memories[number], q)
        u = u + block.out(rms(read, block.read_norm).flatten())
        u = u + mlp(block.mlp, u)
    rounds = math.ceil(settings.max_rounds * surprise / (128 * len(codes)))
    rounds = min(max(rounds, 1), settings.max_rounds)
    for _ in range(rounds := rounds if settings.rounds == "adaptive" else settings.rounds):
        u = u + mlp(model.refine, u)
    return rms(u, model.summary_norm), rounds


def plain_reading(model, symbols, window):
    """The equations, a symbol at a time: entry t predicts `symbols[t]` from those before it."""
    settings, heads = model.settings, model.settings.heads
    codes = [model.embedding.weight[257]] * settings.ring  # newest first
    memories, summary = [0] * settings.layers, torch.zeros(settings.width).double()
    logits, fast_logits, patches, surprise, length = [], [], [], 0, 0
    for t, symbol in enumerate(symbols):
        features = F.gelu(model.fast_in(torch.cat(codes[:4])))
        h = model.summary_out(summary) + features + model.offsets.weight[length]
        for layer in model.decoder:
            keys, values = ([m(e).view(heads, -1) for e in codes] for m in (layer.k, layer.v))
            query = layer.q(rms(h, layer.norm)).view(heads, -1)
            h = h + layer.out(attend(query, keys, values, layer.lag_bias))
            h = h + mlp(layer.mlp, h)
        logits.append(model.head(rms(h, model.norm)))
        fast_logits.append(model.fast_head(features))
        if t == window:
            break
        codes = [model.embedding.weight[symbol], *codes[:-1]]
        surprise += round(-16 * math.log2(fast_logits[-1].softmax(-1)[symbol].item()))
        length += 1
        wanted = surprise >= 16 * settings.patch_bits or symbol == EOD
        forced_later = (window - 1 - t) // settings.max_patch_bytes
        if length == settings.max_patch_bytes or (
            wanted and len(patches) + 1 + forced_later <= settings.max_patches
        ):
            summary, rounds = plain_summary(model, codes[:length], surprise, memories)
            patches.append((length, rounds))
            surprise = length = 0
    return torch.stack(logits), torch.stack(fast_logits), patches


@pytest.mark.parametrize("keys", [{}, {"max_patches": 11}, {"rounds": 2}])
def test_plain_loop_gives_the_same_logits_loss_gradients_and_figures(keys):
    model, ids = toy_model("trident", **keys), text(1, 41)
    with torch.no_grad():  # a stretch that the fast head expects, so that the rounds vary
        model.fast_head.weight[0] += 1
        ids[:, 8:20] = 0
    logits, fast_logits, patches = plain_reading(model, ids[0].tolist(), 40)
    close(model.logits(ids[:, :-1])[0], logits[1:])
    main, fast = (
        F.cross_entropy(x[1:], ids[0, 1:], reduction="sum") for x in (logits, fast_logits)
    )
    output = model(ids[:, :-1], ids[:, 1:])
    close((output.loss_sum, output.extra_sum), (main, 0.25 * fast))
    trained = output.loss_sum + output.extra_sum
    close(gradients(model, trained), gradients(model, main + 0.25 * fast), 1e-8)

    lengths, rounds = zip(*patches, strict=True)
    assert len(set(lengths)) > 1 and (len(set(rounds)) > 1 or "rounds" in keys)
    figures = {name: (top / bottom).item() for name, (top, bottom) in output.stats.items()}
    assert (figures.pop("capped") > 0) == ("max_patches" in keys)
    assert figures == pytest.approx(
        {
            "bits_per_byte": main.item() / math.log(2) / (ids[0, 1:] != EOD).sum().item(),
            "patch_length": sum(lengths) / len(patches),
            "rounds": sum(rounds) / len(patches),
        }
    )


def test_causal_at_every_position_while_the_cap_binds():
    model, ids = toy_model("trident", max_patches=9, patch_bits=10), text(2, 30)
    reading = model.read(ids)
    assert reading.patches.capped > 0
    for first in range(1, 30):
        changed = torch.cat((ids[:, :first], text(2, 30 - first, seed=first + 1)), dim=1)
        close(model.logits(changed)[:, :first], reading.logits[:, :first], 1e-12)


@pytest.mark.parametrize("sizes", [1, [2, 19, 1, 8], 15])
def test_any_split_with_carried_state_equals_one_call(sizes):
    model, ids = toy_model("trident"), text(3, 30)
    whole, state, logits = model.read(ids), None, []
    for piece in ids.split(sizes, dim=1):
        reading = model.read(piece, state)
        state = reading.state
        logits.append(reading.logits)
    close(torch.cat(logits, dim=1), whole.logits)
    close(state, whole.state)


@pytest.mark.parametrize("chunk_size", [2, 7, 64])
def test_chunk_size_changes_nothing(chunk_size):
    plain, chunked = (toy_model("trident", chunk_size=n).read(text(2, 50)) for n in (1, chunk_size))
    close(chunked.logits, plain.logits)
    close(chunked.state, plain.state)


def test_a_row_of_windows_learns_as_calls_that_pass_state_with_gradients():
    keys = {"max_patches": 4, "patch_bits": 10}
    model, ids = toy_model("trident", seq_len=36, tbptt_windows=3, **keys), text(2, 36)
    whole, state, logits = model.read(ids), None, []
    assert whole.patches.capped > 0
    for window in ids.split(12, dim=1):
        reading = model.read(window, state)
        state = reading.state
        logits.append(reading.logits)
    close(whole.state, state)
    losses = (x.sin().sum() for x in (whole.logits, torch.cat(logits, dim=1)))
    model.fast_head.requires_grad_(False)  # the main logits do not depend on it
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    close(*(torch.autograd.grad(loss, learning) for loss in losses), 1e-8)


def test_state_is_taken_after_each_rows_last_real_symbol():
    model, ids = toy_model("trident"), text(3, 20)
    targets = ids.clone()
    targets[1, 7:] = targets[2] = IGNORE
    state, start = model(ids, targets).state, model.initial_state(3, ids.device)
    assert not any(tensor.requires_grad for tensor in state)
    close([tensor[2] for tensor in state], [tensor[2] for tensor in start], 0)
    close([tensor[1:2] for tensor in state], model.read(ids[1:2, :7]).state)


@given(
    st.lists(st.tuples(st.sampled_from([0, 0, 0, EOD]), st.integers(0, 300)), min_size=1),
    st.integers(1, 6),
    st.integers(0, 3),
    st.integers(0, 5),
)
def test_both_caps_hold_and_every_symbol_is_in_one_patch(stream, longest, spare, carried):
    count, carried = len(stream), carried % longest
    most = math.ceil(count / longest) + spare
    settings = resolve_model({"family": "trident", "max_patch_bytes": longest, "max_patches": most})
    symbols, surprises = torch.tensor([stream]).unbind(-1)
    still_open = torch.tensor([[7, carried]])
    found = find_patches(symbols, surprises, torch.tensor([count]), still_open, count, settings)
    assert found.lengths.shape[1] <= most and found.lengths.max() <= longest
    assert found.lengths.sum() + found.still_open[0, 1] == carried + count
    assert found.surprises.sum() + found.still_open[0, 0] == 7 + surprises.sum()
    assert found.offsets[0, -1] == found.still_open[0, 1]


@pytest.mark.parametrize(("preset", "size"), [("micro", 33_416), ("scout", 1_575_176)])
def test_state_bytes_per_stream(preset, size):
    with torch.device("meta"):
        state = fresh_model("trident", preset=preset).initial_state(1, torch.device("meta"))
    assert 4 * sum(tensor.numel() for tensor in state) == size


def test_initial_values():
    model = fresh_model("trident", preset="micro")
    assert model.core[0].retention_bias.tolist() == pytest.approx([0, 5 / 3, 10 / 3, 5])
    assert model.decoder[0].lag_bias[:, 2].tolist() == [-2, -0.5, -0.125, -0.03125]
    assert model.core[0].out.weight.std().item() == pytest.approx(0.02 / 6**0.5, rel=0.05)


@pytest.mark.parametrize(
    "keys", [{"min_retention": 0}, {"min_retention": 1}, {"patch_bits": 0}, {"rounds": "none"}]
)
def test_values_out_of_range_are_refused(keys):
    with pytest.raises(LmprepError, match=f"model.{next(iter(keys))}"):
        resolve_model({"family": "trident", **keys})


def test_tokens_that_are_not_bytes_are_refused_with_the_fix():
    settings = resolve_model({"family": "trident"})
    (fault,) = settings.faults(vocab_size=4096, seq_len=64)
    assert "--tokenizer bytes" in fault
