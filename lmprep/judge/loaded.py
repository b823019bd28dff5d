"""A stored run's weights, ready to be scored."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel
from lmprep.train.checkpoints import stored_model
from lmprep.train.devices.parallel import choose_precision, computing_in
from lmprep.train.devices.world import World
from lmprep.train.evaluation.continuations import ContinuationScorer
from lmprep.train.evaluation.held_out_loss import Scorer

MAX_ROWS_AT_ONCE = 32  # the run may have spread its batch over many more devices than are here


class LoadedRun(NamedTuple):
    model: LanguageModel
    curriculum: Curriculum
    world: World

    @property
    def rows_at_once(self) -> int:
        recipe = self.curriculum.recipe
        return min(recipe.micro_batch_size, recipe.train.batch_size, MAX_ROWS_AT_ONCE)

    def scorer(self, *, carry_state: bool = False) -> Scorer:
        lane_windows = self.curriculum.recipe.data.stream_windows if carry_state else 1
        return Scorer(
            self.model,
            self.world,
            self.rows_at_once,
            lane_windows,
            shows_progress=True,
            carries=carry_state,
        )

    def asker(self) -> ContinuationScorer:
        return ContinuationScorer.of(self.model, self.curriculum, self.world, self.rows_at_once)


@contextmanager
def loaded(run: StoredRun, world: World) -> Iterator[LoadedRun]:
    """In evaluation mode and the device's precision."""
    model = stored_model(run.require("weights"), run.curriculum).to(world.device)
    with torch.no_grad(), computing_in(choose_precision("auto", world.device), world.device):
        yield LoadedRun(model, run.curriculum, world)


def diverged(run: StoredRun) -> LmprepError:
    return LmprepError(
        f"the loss of {run.path} is not finite, so its training has diverged; "
        "name an earlier checkpoint from the run's checkpoints folder"
    )
