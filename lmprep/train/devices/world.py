"""The processes that train one model, and the few things that they do together."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lmprep.errors import LmprepError

T = TypeVar("T")

TIMEOUT = timedelta(minutes=30)  # long enough for rank 0 to write a large checkpoint


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Rank 0 alone writes files and prints."""
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. Every rank gets its result or its error, so none hangs."""
        if self.size == 1:
            return work()
        message: list[Any] = [None, None]
        if self.leads:
            try:
                message[0] = work()
            except (LmprepError, OSError) as error:
                message[1] = str(error)
        dist.broadcast_object_list(message, src=0)
        if message[1] is not None:
            raise LmprepError(message[1])
        result: T = message[0]
        return result

    def on_every_rank(self, work: Callable[[], T]) -> T:
        """Run `work`, which exchanges nothing. If it fails on any rank, it fails on all."""
        if self.size == 1:
            return work()
        try:
            result, fault = work(), None
        except (LmprepError, OSError) as error:
            fault = str(error)
        faults = self.gather(fault)
        for rank, fault in enumerate(faults):
            if fault is not None:
                raise LmprepError(fault if len(set(faults)) == 1 else f"on rank {rank}: {fault}")
        return result

    def require_same(self, facts: dict[str, object]) -> None:
        """Refuse ranks that were started with different commands, recipes or shards."""
        first, *others = self.gather(facts)
        for rank, other in enumerate(others, start=1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise LmprepError(
                        f"the ranks disagree on {name}: rank 0 has {first.get(name)}, and rank "
                        f"{rank} has {other.get(name)}. Give every node the same command, "
                        "recipe and shards"
                    )


def _choose_device(choice: str) -> torch.device:
    if choice not in ("auto", "cpu", "cuda"):
        raise LmprepError(
            f'--device or train.device should be "auto", "cpu" or "cuda", not {choice!r}; '
            "CUDA_VISIBLE_DEVICES chooses among GPUs"
        )
    if choice == "cpu" or (choice != "cuda" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise LmprepError(
            'train.device: "cuda", but torch finds no GPU; install a CUDA build of torch, '
            'or set it to "cpu"'
        )
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    count = torch.cuda.device_count()
    if "LOCAL_RANK" in os.environ:
        index = int(os.environ["LOCAL_RANK"])
    else:  # as under `mp.spawn`. The caller may have chosen a GPU; if not, the rank does
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
        index = torch.cuda.current_device() or rank % count
    if index >= count:
        raise LmprepError(f"this machine has {count} GPUs; start at most that many processes on it")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _meet(device: torch.device) -> None:
    store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # `torchrun --max-restarts` keeps its store, with the addresses of the dead workers in it, so
    # each attempt gets keys of its own. Nodes count their attempts apart: see docs/scaling-out.md.
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if one_node else "0"
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.PrefixStore(f"lmprep-{attempt}", store),
        rank=rank,
        world_size=size,
        timeout=TIMEOUT,
        device_id=device if on_gpu else None,
    )


@contextmanager
def join_world(device_choice: str) -> Iterator[World]:
    """Join the other processes that `torchrun` started, if there are any."""
    device = _choose_device(device_choice)
    if dist.is_initialized():  # by a caller of the library, who also ends it
        yield World(device, dist.get_rank(), dist.get_world_size())
    elif int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
    else:
        _meet(device)
        try:
            yield World(device, dist.get_rank(), dist.get_world_size())
        except (LmprepError, KeyboardInterrupt):
            if device.type == "cpu":  # NCCL would wait here for ranks that met no error
                dist.destroy_process_group()
            raise
        dist.destroy_process_group()
