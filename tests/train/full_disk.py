"""Trains on each rank, with a disk that is full for the save of step 4. Says what the rank got."""

import sys
from pathlib import Path

from lmprep.errors import LmprepError
from lmprep.train import checkpoints
from lmprep.train.devices.world import join_world
from lmprep.train.training import train_model


def save_file(tensors, path, save=checkpoints.save_file):
    if "step-00000004" in path.parent.name:
        raise OSError(28, "No space left on device")
    save(tensors, path)


if __name__ == "__main__":
    checkpoints.save_file = save_file
    recipe, out = map(Path, sys.argv[1:])
    with join_world("cpu") as world:
        try:
            train_model(recipe, out)
        except LmprepError as error:
            out.with_name(f"rank-{world.rank}").write_text(str(error))
