import pytest
import torch
import torch.nn.functional as F

from lmprep.models.shared.layers import RMSNorm, rope_angles, rotate_halves, rotate_neighbours


@pytest.mark.parametrize("shape", [(6,), (5, 6), (2, 3, 4, 6)])
def test_rms_norm_equals_torchs_with_gradients(shape):
    torch.manual_seed(0)
    norm = RMSNorm(6, eps=0.1).double()
    torch.nn.init.normal_(norm.weight)
    x = torch.randn(*reversed(shape), dtype=torch.float64).permute(*reversed(range(len(shape))))
    inputs, upstream = (x.requires_grad_(), norm.weight), torch.randn(shape).double()
    ours, theirs = norm(x), F.rms_norm(x, (6,), norm.weight, 0.1)
    torch.testing.assert_close(
        (ours, torch.autograd.grad(ours, inputs, upstream)),
        (theirs, torch.autograd.grad(theirs, inputs, upstream)),
    )


def test_rope_is_a_complex_rotation_of_each_pair():
    torch.manual_seed(0)
    x, positions = torch.randn(2, 5, 8).double(), torch.arange(1000, 1005)
    angles = torch.tensor(
        [[t * 100 ** (-i / 4) for i in range(4)] for t in range(1000, 1005)], dtype=torch.float64
    )
    rope = rope_angles(positions, 8, 100, x.dtype)
    for rotate, first, second in [
        (rotate_halves, slice(4), slice(4, 8)),
        (rotate_neighbours, slice(0, 8, 2), slice(1, 8, 2)),
    ]:
        expected = torch.complex(x[..., first], x[..., second]) * (1j * angles).exp()
        turned = rotate(x, rope)
        torch.testing.assert_close(torch.complex(turned[..., first], turned[..., second]), expected)
