"""Copies of the metrics for TensorBoard, Weights & Biases and trackio."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from lmprep.progress import warn
from lmprep.storage.files import write_atomic

PROJECT = "lmprep"
ID_FILE = "tracker-id"

Log = Callable[[int, dict[str, float]], object]
Close = Callable[[], object]


def _run_name(run_folder: Path) -> tuple[str, str]:
    """A name and an id that a resume finds again, and that no other run called `run` shares."""
    path = run_folder / ID_FILE
    if not path.exists():
        write_atomic(path, os.urandom(4).hex())
    run_id = path.read_text().strip()
    return f"{run_folder.resolve().name}-{run_id}", run_id


def _tensorboard(run_folder: Path, config: dict[str, Any]) -> tuple[Log, Close]:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(run_folder / "tensorboard", flush_secs=10)

    def log(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return log, writer.close


def _wandb(run_folder: Path, config: dict[str, Any]) -> tuple[Log, Close]:
    import wandb

    name, run_id = _run_name(run_folder)
    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", PROJECT),
        name=os.environ.get("WANDB_NAME", name),
        id=os.environ.get("WANDB_RUN_ID", run_id),
        resume="allow",
        dir=run_folder,
        config=config,
        # The rest would send the command line, the working folder and the repository's address.
        settings=wandb.Settings(
            console="off", x_disable_meta=True, x_disable_machine_info=True, disable_git=True
        ),
    )
    # wandb drops a step lower than its last, and a rollback repeats steps: so ours is a metric.
    run.define_metric("*", step_metric="step")
    return lambda step, values: run.log(values | {"step": step}), run.finish


def _trackio(run_folder: Path, config: dict[str, Any]) -> tuple[Log, Close]:
    import trackio

    run = trackio.init(
        project=os.environ.get("TRACKIO_PROJECT", PROJECT),
        name=os.environ.get("TRACKIO_NAME") or _run_name(run_folder)[0],
        space_id=os.environ.get("TRACKIO_SPACE_ID"),
        resume="allow",
        config=config,
    )
    run.config = dict(config)  # it has added the command line and the script's path
    return lambda step, values: run.log(dict(values), step=step), run.finish


# Each name is also that of the library, and of the extra that installs it.
OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb, "trackio": _trackio}


class Tracker:
    """One library, kept at arm's length: its failures become a single warning."""

    def __init__(self, name: str, run_folder: Path, config: dict[str, Any]) -> None:
        self.name, self._warned = name, False
        self._log: Log = lambda step, values: None
        self._close: Close = lambda: None
        with self._contained("start"):
            self._log, self._close = OPENERS[name](run_folder, config)

    @contextmanager
    def _contained(self, action: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # standard output is for the command's result
                yield
        except Exception as error:
            if not self._warned:
                warn(
                    f"the tracker {self.name} failed to {action} ({error!r}); "
                    "the run goes on, and metrics.jsonl has every value"
                )
            self._warned = True

    def log(self, step: int, values: dict[str, float]) -> None:
        with self._contained(f"log step {step}"):
            self._log(step, values)

    def close(self) -> None:
        with self._contained("close"):
            self._close()
