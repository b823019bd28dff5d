"""Refuses a user's model that would not give on several ranks what it gives in one process."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel, ModelOutput
from lmprep.train.devices.world import TIMEOUT, World


def check_buffers(model: LanguageModel, world: World) -> None:
    """A checkpoint has one copy of each buffer, so none may depend on a rank's own rows."""
    stored = model.state_dict(keep_vars=True)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    if not buffers:
        return
    first, *others = world.gather({name: _fingerprint(b) for name, b in buffers.items()})
    if differing := [name for name in first if any(o.get(name) != first[name] for o in others)]:
        raise LmprepError(
            f"model.family: the buffer {differing[0]} differs between ranks, as each updates it "
            "from its own rows. Train in one process, or sum its update over the ranks with "
            "torch.distributed.all_reduce; a mere cache can be registered with persistent=False"
        )


def _fingerprint(buffer: Tensor) -> list[float]:
    """Weighted by place, as counts by expert add up to the same on every rank."""
    values = (torch.view_as_real(buffer) if buffer.is_complex() else buffer).detach().flatten()
    values = values.float().nan_to_num(0.0, 1.0, -1.0).double()
    places = torch.arange(len(values), dtype=values.dtype, device=values.device)
    return [float(values.sum()), float(values @ places)]


class SameUse:
    """FSDP2 pairs the ranks' exchanges by their order alone. If one rank passed over a block or a
    parameter, it would be given another's weights, or sum the gradients of different ones.

    So the ranks compare before each exchange, on the CPU, which leaves the device running.
    """

    def __init__(self, model: LanguageModel, world: World) -> None:
        self._size, self._names = world.size, dict[int, str]()
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT)
        paths = {module: name for name, module in model.named_modules()}
        for block in model.repeated_blocks():
            block.register_forward_pre_hook(partial(self._before, paths[block]), prepend=True)
        for unit in (*model.repeated_blocks(), model):
            unit.register_forward_pre_hook(partial(self._name_whole_parameters, paths[unit]))
        model.register_forward_hook(self._after)

    def _before(self, path: str, *_: object) -> None:
        self._compare({path})

    def _name_whole_parameters(self, path: str, unit: nn.Module, _inputs: object) -> None:
        self._names |= {id(p): name for name, p in unit.named_parameters(prefix=path)}

    def _after(self, _model: nn.Module, _inputs: object, output: ModelOutput) -> None:
        used = (self._names.get(id(leaf)) for leaf in _leaves(output.loss_sum))
        self._compare(set(filter(None, used)))

    def _compare(self, used: set[str]) -> None:
        every = [used] * self._size
        dist.all_gather_object(every, used, group=self._group)
        if uneven := set.union(*every) - set.intersection(*every):
            raise LmprepError(
                f'train.parallel: "fsdp" needs every rank to use the same parameters, but only '
                f'some used {min(uneven)}; set train.parallel = "ddp", which allows that'
            )


def _leaves(result: Tensor) -> Iterator[Tensor]:
    """The tensors that a backward pass from `result` would give a gradient."""
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
