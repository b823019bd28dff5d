"""How long a save of `gpt` `124m` holds the training loop, against how long it takes in all.

The optimizer's state has its real size. In place of steps, the loop sleeps as if it waited for a
GPU. Whatever it sleeps too long counts as held, so a writer that kept Python's lock would show.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.harness import argument_parser, median_ratio, random_shards, report
from lmprep.train.devices.world import World
from lmprep.train.learner_setup import build_learner
from lmprep.train.saving import BackgroundSave
from lmprep.train.session import Session
from lmprep.train.starting import TrainRequest, plan_start

NAP_SECONDS = 0.05
RECIPE = """
data = { shards = "shards", seq_len = 8 }
model = { preset = "124m" }
train = { steps = 100, batch_size = 1, device = "cpu" }
eval = { windows = 0 }
checkpoint = { keep = 1 }
"""


def one_save(session: Session) -> tuple[float, float]:
    """The seconds for which the loop was held, and those until the save was whole."""
    session.progress.step += 1
    started, naps = time.perf_counter(), 0
    session.save()
    while session.saving.is_running():
        time.sleep(NAP_SECONDS)
        naps += 1
    session.finish_saving()
    seconds = time.perf_counter() - started
    return seconds - naps * NAP_SECONDS, seconds


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.work) as scratch, BackgroundSave() as saving:
        recipe, out = Path(scratch, "recipe.toml"), Path(scratch, "run")
        random_shards(Path(scratch), vocab_size=50_304, tokens=1000)
        recipe.write_text(RECIPE)
        start = plan_start(TrainRequest(recipe, out, []), False, None)
        learner = build_learner(start, World(torch.device("cpu")), lambda: False)
        for name, weights in learner.model.named_parameters():
            is_matrix = learner.model.roles()[name] == "matrix"
            keys = ["momentum"] if is_matrix else ["exp_avg", "exp_avg_sq"]
            state = learner.optimizers.parts[0 if is_matrix else 1].state
            state[weights] = {key: weights.detach().clone() for key in keys}
        session = Session(out, start, learner, saving, 100)
        out.mkdir()
        session.writer.write_manifest()
        session.writer.logs.rewind([])
        first, *later = (one_save(session) for _ in range(args.runs + 1))
    held, whole = zip(*later, strict=True)
    report("the first save, into fresh memory, holds the loop for", first[0], "s")
    report("a later one holds it for", statistics.median(held), "s")
    report("and is whole after", statistics.median(whole), "s")
    report("held / whole", median_ratio(held, whole), at_most=0.25)


if __name__ == "__main__":
    main()
