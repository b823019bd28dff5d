"""`eval --task` and `--harness` against lm-evaluation-harness's own back end for transformers.

All three score one run on published tasks, under the harness's own task settings, and are compared
example by example. Then `--task` and that back end are timed, from loaded weights to scores. The
back end gets its fastest batch size, and is timed only inside `loglikelihood`.

TASKS is a folder with the raw validation rows, as Arrow, Parquet or JSON Lines, in files named
arc_easy, piqa, hellaswag, winogrande and lambada. It needs the `harness` extra, and accelerate.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import lm_eval
import lm_eval.tasks
from lm_eval.models.huggingface import HFLM

import lmprep
from benchmarks.harness import in_turns, median_ratio, report
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.judge.loaded import loaded
from lmprep.prep.tasks.files import read_tasks
from lmprep.train.devices.world import join_world
from lmprep.train.evaluation.tasks import EncodedTask

SETTINGS = {
    "arc_easy": "arc/arc_easy.yaml",
    "piqa": "piqa/piqa.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "winogrande": "winogrande/default.yaml",
    "lambada": "lambada/lambada_openai.yaml",
}
BATCH_SIZES = (8, 32)


class RecordingBackEnd(HFLM):
    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        self.requests = requests
        return super().loglikelihood(requests, disable_tqdm=True)


def write_settings(files: list[Path], folder: Path) -> None:
    """The harness's own, but for where the rows are."""
    for file in files:
        settings = {
            "include": f"{lm_eval.tasks.__path__[0]}/{SETTINGS[file.stem]}",
            "task": file.stem,
            "tag": [],
            "dataset_path": file.suffix[1:].removesuffix("l"),
            "dataset_kwargs": {"data_files": {"test": str(file.resolve())}},
            "test_split": "test",
        } | dict.fromkeys(("dataset_name", "training_split", "validation_split"))
        (folder / f"{file.stem}.yaml").write_text(json.dumps(settings))


def check_agreement(args: argparse.Namespace, files: list[Path], work: Path, peer: HFLM) -> None:
    names, options = [file.stem for file in files], {"limit": args.limit, "windows": 0}
    ours = {
        "--task": lmprep.evaluate(args.run, task=files, answers=True, **options),
        "--harness": lmprep.evaluate(
            args.run, harness=names, include_path=work, answers=True, **options
        ),
    }
    manager = lm_eval.tasks.TaskManager(include_path=str(work), include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        peer, tasks=names, task_manager=manager, limit=args.limit, bootstrap_iters=0
    )
    for flag, result in ours.items():
        for name, score in result["tasks"].items():
            pairs = list(zip(score["answers"], theirs["samples"][name], strict=True))
            gap = max(
                abs(value - found[0])
                for a, s in pairs
                for value, found in zip(a["log_probabilities"], s["filtered_resps"], strict=True)
            )
            same = sum(
                (a["correct"], a["correct_norm"]) == (s["acc"], s.get("acc_norm", s["acc"]))
                for a, s in pairs
            )
            print(
                f"{flag} {name}: {same} of {len(pairs)} verdicts equal, log-probabilities within "
                f"{gap:.1e}; accuracy {score['accuracy']:.3f}, {score['cut']} cut"
            )


def time_both(args: argparse.Namespace, files: list[Path], peer: RecordingBackEnd) -> None:
    def theirs(batch_size: int) -> float:
        peer.batch_size_per_gpu, started = batch_size, time.process_time()
        peer.loglikelihood(peer.requests)
        return time.process_time() - started

    def ours() -> float:
        started = time.process_time()
        for task in tasks:
            EncodedTask(task, run.curriculum, 0, args.limit).answers(run.asker())
        return time.process_time() - started

    tasks, requests = read_tasks(files), peer.requests
    with join_world("cpu") as world, loaded(StoredRun(args.run), world) as run:
        contenders = {f"back end, {n} at once": lambda n=n: theirs(n) for n in BATCH_SIZES}
        seconds = in_turns({"lmprep": ours, **contenders}, args.runs)
    own = seconds.pop("lmprep")
    ratio = min(median_ratio(times, own) for times in seconds.values())
    report(f"speed on {len(requests):,} choices, in CPU time", ratio, "times", at_least=1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="of the gpt or the hf family")
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--limit", type=int, default=200, help="examples of each task")
    parser.add_argument("--runs", type=int, default=3, help="turns for each; 0 times nothing")
    args = parser.parse_args()
    files = [file for file in sorted(args.tasks.iterdir()) if file.stem in SETTINGS]
    with tempfile.TemporaryDirectory() as scratch:
        write_settings(files, work := Path(scratch))
        lmprep.export_model(args.run, work / "model", format="hf")
        peer = RecordingBackEnd(str(work / "model"), device="cpu", batch_size=BATCH_SIZES[0])
        check_agreement(args, files, work, peer)
        if args.runs:
            time_both(args, files, peer)


if __name__ == "__main__":
    main()
