import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lmprep.models.mamba.scan import SCANS, selective_scan
from tests.models.helpers import (
    close,
    decoded,
    fresh_model,
    gradients,
    random_ids,
    rms,
    toy_model,
)


def plain_scan(step, signal, write, read, rate, state):
    outputs = []
    for t in range(step.shape[1]):
        delta = step[:, t, None]
        state = (delta * rate).exp() * state + delta * write[:, t, :, None] * signal[:, t, None]
        outputs.append((read[:, t, :, None] * state).sum(1))
    return torch.stack(outputs, dim=1), state


def plain_logits(model, ids):
    x = model.embeddings.weight[ids]
    for block in model.layers:
        mixer, settings, size = block.mixer, model.settings, model.settings.state_size
        a, z = mixer.in_proj(rms(x, block.norm, 1e-5)).chunk(2, dim=-1)
        taps, padded = mixer.conv1d.weight[:, 0].T, F.pad(a, (0, 0, settings.conv_width - 1, 0))
        convolved = sum(tap * padded[:, i : i + ids.shape[1]] for i, tap in enumerate(taps))
        u = F.silu(mixer.conv1d.bias + convolved)
        delta, b, c = mixer.x_proj(u).split([settings.step_rank, size, size], dim=-1)
        y, _ = plain_scan(F.softplus(mixer.dt_proj(delta)), u, b, c, -mixer.A_log.exp().T, 0)
        x = x + mixer.out_proj((y + mixer.D * u) * F.silu(z))
    return rms(x, model.norm_f, 1e-5) @ model.embeddings.weight.T


@pytest.mark.parametrize("positions", [1, 3, 17, 64])
def test_loop_parallel_scan_and_decoding_agree_with_gradients(positions):
    ids, model = random_ids(2, positions), toy_model("mamba")
    expected = plain_logits(model, ids)
    expected_gradients = gradients(model, expected.sin().sum())
    looping = toy_model("mamba", scan="loop")
    for owner, logits in [
        (model, model.logits(ids)),
        (looping, looping.logits(ids)),
        (model, decoded(model, ids, 1)[0]),
    ]:
        close(logits, expected)
        close(gradients(owner, logits.sin().sum()), expected_gradients, 1e-8)


@given(st.integers(1, 40), st.integers(1, 41), st.sampled_from(sorted(SCANS)), st.integers(1, 3))
def test_any_chunking_equals_the_recurrence(positions, chunk, scan, rows):
    torch.manual_seed(positions)
    wide, narrow = (rows, positions, 5), (rows, positions, 3)
    inputs = [torch.rand(wide), *map(torch.randn, (wide, narrow, narrow)), -torch.rand(3, 5)]
    inputs = [tensor.double().requires_grad_() for tensor in (*inputs, torch.randn(rows, 3, 5))]
    results = selective_scan(*inputs, scan=SCANS[scan], chunk=chunk), plain_scan(*inputs)
    close(*results)
    close(*(torch.autograd.grad(y.sin().sum() + h.cos().sum(), inputs) for y, h in results))


def test_steep_decay_underflows_harmlessly():
    torch.manual_seed(0)
    inputs = [torch.full((1, 64, 2), 30.0), *torch.randn(3, 1, 64, 2), -torch.full((2, 2), 16.0)]
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    outputs = selective_scan(*inputs)[0], plain_scan(*inputs, 0)[0]
    close(*outputs, 1e-4)
    close(*(torch.autograd.grad(output.sum(), inputs) for output in outputs), 1e-4)


def test_states_of_all_positions_are_never_kept():
    step, signal = torch.rand(2, 2, 256, 32, requires_grad=True)
    write, read = torch.rand(2, 2, 256, 16)
    output, _ = selective_scan(step, signal, write, read, -torch.ones(16, 32), chunk=16)
    kept = output.grad_fn.next_functions[0][0].saved_tensors
    assert sum(tensor.numel() for tensor in kept) < 2 * 256 * 32 * 16 / 3


def test_initial_values():
    model = fresh_model("mamba", layers=4)
    mixer = model.layers[0].mixer
    close(mixer.A_log[5].exp(), torch.arange(1.0, 9), 1e-6)
    steps = F.softplus(mixer.dt_proj.bias)
    assert 0.00099 < steps.min() < 0.0015 and 0.07 < steps.max() < 0.101
    assert mixer.dt_proj.weight.abs().max().item() == pytest.approx(8**-0.5, rel=0.01)
    assert mixer.out_proj.weight.abs().max().item() == pytest.approx(256**-0.5 / 2, rel=0.01)
    assert model.embeddings.weight.std().item() == pytest.approx(0.02, rel=0.05)


def test_spare_rows_of_the_embedding_are_never_sampled():
    model, ids = toy_model("mamba", vocab_size=264), random_ids(1, 4)
    close(model.decode(ids)[0], model.logits(ids)[:, -1, :257])
