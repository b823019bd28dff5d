"""Sizes the micro-batch to a GPU, by measuring passes that are sure to fit."""

import math

import torch

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.stream import BatchStream
from lmprep.progress import note
from lmprep.train.devices.parallel import local_part
from lmprep.train.learner import Learner

USABLE = 0.85  # of the free memory; the rest is for fragmentation, the compiler and NCCL
STATE_BYTES = {"muon": 8, "adamw": 8, "adam8bit": 2}  # a weight, at most; the others keep little


def _coming_state_bytes(learner: Learner) -> int:
    """An optimizer makes its state at its first update."""
    optimizers = learner.optimizers
    if any(part.state for part in optimizers.parts):
        return 0
    weights = sum(local_part(parameter).numel() for parameter in learner.model.parameters())
    return STATE_BYTES.get(optimizers.name, 0) * weights


def fit_micro_batch(learner: Learner, curriculum: Curriculum) -> None:
    """Double the rows for as long as twice their memory is free on every rank.

    Memory grows no faster than the rows, so no pass runs out, which would leave other ranks
    waiting. The passes are not compiled, like evaluation; compiled ones need less.
    """
    world = learner.world
    share, rows = math.ceil(curriculum.recipe.train.batch_size / world.size), 1
    with learner.rehearsing(next(iter(BatchStream(curriculum, world.rank, world.size, 0)))) as run:
        run(rows)  # the gradients and the libraries' workspaces are there from now on
        torch.cuda.empty_cache()
        room = USABLE * torch.cuda.mem_get_info()[0] - _coming_state_bytes(learner)
        while (more := min(2 * rows, share)) > rows:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run(rows)
            needed = (torch.cuda.max_memory_allocated() - before) * more / rows
            if not all(world.gather(needed <= room)):
                break
            rows = more
    learner.micro_batch_size = rows
    if world.leads:
        note(f"train.micro_batch_size is not set; {rows:,} rows at once fit the GPU")
