"""Mamba's selective scan, in chunks, so that no [rows, positions, state, channels] tensor is kept.

Inside this module positions come first and channels last, which keeps every slice of positions
contiguous and every broadcast vectorised.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# Values in one chunk's states. A CPU wants them in its cache; a GPU wants few, large kernels.
_CPU_CHUNK_VALUES = 2**19
_GPU_CHUNK_VALUES = 2**25
_MIN_CHUNK = 16  # positions; one state per chunk is kept for the backward pass

Scan = Callable[[Tensor, Tensor, bool], None]


def loop_scan(links: Tensor, values: Tensor, reverse: bool) -> None:
    """In place: `values[t + 1] += links[t] * values[t]`, or the mirror image if `reverse`."""
    rows, joins = values.unbind(), links.unbind()
    if reverse:
        rows, joins = rows[::-1], joins[::-1]
    for before, link, after in zip(rows, joins, rows[1:], strict=False):
        after.addcmul_(link, before)


def parallel_scan(links: Tensor, values: Tensor, reverse: bool) -> None:
    """The same in logarithmic depth: join neighbours, scan the pairs, then fill in between."""

    def every_other(tensor: Tensor, start: int, count: int) -> Tensor:
        if reverse:
            start = len(tensor) - start - 2 * count + 1
        return tensor[start : start + 2 * count : 2]

    pairs, between = len(values) // 2, (len(values) - 1) // 2
    if not pairs:
        return
    odd = every_other(values, 1, pairs)
    odd.addcmul_(every_other(links, 0, pairs), every_other(values, 0, pairs))
    if pairs > 1:
        joined = every_other(links, 1, pairs - 1) * every_other(links, 2, pairs - 1)
        parallel_scan(joined, odd, reverse)
    if between:
        even = every_other(values, 2, between)
        even.addcmul_(every_other(links, 1, between), every_other(values, 1, between))


SCANS: dict[str, Scan] = {"parallel": parallel_scan, "loop": loop_scan}


def _chunk_states(
    step: Tensor, drive: Tensor, write: Tensor, rate: Tensor, start: Tensor, scan: Scan
) -> tuple[Tensor, Tensor]:
    """The decay and the state at each position of a chunk: [positions, rows, state, channels]."""
    decay = (step.unsqueeze(2) * rate).exp_()
    states = write.unsqueeze(3) * drive.unsqueeze(2)
    states[0].addcmul_(decay[0], start)
    scan(decay[1:], states, False)
    return decay, states


class _SelectiveScan(torch.autograd.Function):
    """Keeps the state before each chunk, and computes the chunk again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        step: Tensor,
        drive: Tensor,
        write: Tensor,
        read: Tensor,
        rate: Tensor,
        state: Tensor,
        scan: Scan,
        chunk: int,
    ) -> tuple[Tensor, Tensor]:
        ctx.scan = scan
        ctx.chunks = [slice(at, at + chunk) for at in range(0, len(step), chunk)]
        output, starts = torch.empty_like(drive), []
        for span in ctx.chunks:
            starts.append(state)
            _, states = _chunk_states(step[span], drive[span], write[span], rate, state, scan)
            torch.matmul(read[span].unsqueeze(2), states, out=output[span].unsqueeze(2))
            state = states[-1].clone()
        ctx.save_for_backward(step, drive, write, read, rate, *starts)
        return output, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor, d_state: Tensor) -> tuple[Tensor | None, ...]:
        step, drive, write, read, rate, *starts = ctx.saved_tensors
        d_step, d_drive, d_write, d_read = map(torch.empty_like, (step, drive, write, read))
        d_output, d_rate = d_output.contiguous(), torch.zeros_like(rate)
        for span, start in zip(reversed(ctx.chunks), reversed(starts), strict=True):
            decay, states = _chunk_states(
                step[span], drive[span], write[span], rate, start, ctx.scan
            )
            d_out = d_output[span].unsqueeze(2)
            torch.matmul(d_out, states.mT, out=d_read[span].unsqueeze(2))
            d_states = read[span].unsqueeze(3) * d_out
            d_states[-1] += d_state
            ctx.scan(decay[1:], d_states, True)
            torch.matmul(write[span].unsqueeze(2), d_states, out=d_drive[span].unsqueeze(2))
            torch.matmul(drive[span].unsqueeze(2), d_states.mT, out=d_write[span].unsqueeze(2))
            d_exponent = d_states.mul_(decay)
            d_state = d_exponent[0].clone()
            d_exponent[0] *= start
            d_exponent[1:] *= states[:-1]
            # The two products reuse buffers whose contents are no longer needed.
            torch.sum(torch.mul(d_exponent, rate, out=decay), 2, out=d_step[span])
            d_rate += d_exponent.mul_(step[span].unsqueeze(2)).sum((0, 1))
        return d_step, d_drive, d_write, d_read, d_rate, d_state, None, None


@torch.compiler.disable  # tracing would unroll the loop over chunks
def selective_scan(
    step: Tensor,
    signal: Tensor,
    write: Tensor,
    read: Tensor,
    rate: Tensor,
    state: Tensor | None = None,
    *,
    scan: Scan = parallel_scan,
    chunk: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Run `h = exp(step * rate) * h + step * write * signal` and give `read · h` and the last `h`.

    `step` and `signal` are [rows, positions, channels], `write` and `read` [rows, positions,
    state], `rate` [state, channels] and `h` [rows, state, channels]. Works in float32 at least.
    """
    dtype = torch.promote_types(signal.dtype, torch.float32)
    step, signal, write, read = (
        tensor.transpose(0, 1).contiguous().to(dtype) for tensor in (step, signal, write, read)
    )
    if state is None:
        state = signal.new_zeros(signal.shape[1], *rate.shape)
    if chunk is None:
        values = _CPU_CHUNK_VALUES if signal.is_cpu else _GPU_CHUNK_VALUES
        chunk = max(_MIN_CHUNK, values // max(state.numel(), 1))
    with torch.autocast(signal.device.type, enabled=False):
        output, state = _SelectiveScan.apply(
            step, step * signal, write, read, rate.to(dtype).contiguous(), state, scan, chunk
        )
    return output.transpose(0, 1), state
