"""Tokens a second and model FLOPs utilisation (MFU) of `gpt` `124m`, beside GPT-2, on one GPU.

Both are compiled and run in bf16 on the same random tokens, which cost what text does. lmprep
goes through its real trainer with the default optimizer. A token's FLOPs are counted in the usual
way: 6 for each weight of a matrix product, and 12 x layers x width x length for attention. The
optimizer's are left out.
"""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks import gpt2
from benchmarks.harness import lmprep, report
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.stream import open_stream
from lmprep.models.gpt.settings import GptSettings
from lmprep.models.registry import resolve_model
from lmprep.train.training import train_model

# Dense bf16. The first of these that occurs in the device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}
WARMUP_STEPS = 3  # these compile, and are not counted


@dataclass(frozen=True)
class Work:
    device: str
    preset: str
    vocab_size: int
    seq_len: int
    batch_size: int
    micro_batch_size: int
    steps: int
    compile: bool

    @property
    def model(self) -> GptSettings:
        settings = resolve_model({"preset": self.preset})
        assert isinstance(settings, GptSettings)
        return settings

    def flops_per_token(self, block_weights: int) -> int:
        width, layers = self.model.width, self.model.layers
        weights = layers * block_weights + self.vocab_size * width
        return 6 * weights + 12 * layers * width * self.seq_len


def write_recipe(work: Work, folder: Path) -> Path:
    tokens = work.steps * work.batch_size * work.seq_len + 1
    ids = np.random.default_rng(0).integers(work.vocab_size, size=tokens, dtype=np.uint16)
    ids.tofile(folder / "random.bin")
    flags = ["--dtype", "uint16", "--vocab-size", work.vocab_size]
    lmprep("import", folder / "random.bin", "-o", folder / "shards", *flags)
    keys = {
        "data.shards": "shards",
        "data.seq_len": work.seq_len,
        "data.warn_epochs": 0,
        "model.preset": work.preset,
        "train.steps": work.steps,
        "train.batch_size": work.batch_size,
        "train.micro_batch_size": work.micro_batch_size,
        "train.device": work.device,
        "train.precision": "bf16",
        "train.compile": work.compile,
        "eval.windows": 0,
        "log.every_steps": 1,
    }
    recipe = folder / "recipe.toml"
    recipe.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    return recipe


def lmprep_speeds(work: Work, recipe: Path) -> list[float]:
    """Tokens a second at each step. The trainer waits for the device once a step."""
    train_model(recipe, recipe.parent / "run")
    return [line["tokens_per_second"] for line in StoredRun(recipe.parent / "run").metrics()]


def gpt2_speeds(work: Work, recipe: Path) -> list[float]:
    sizes = work.model.model_dump(include={"width", "layers", "heads"})
    model = gpt2.Gpt2(work.vocab_size, work.seq_len, **sizes).to(work.device)
    optimizer, speeds = gpt2.adamw(model, 6e-4), []
    if work.compile:
        model.compile()
    for batch in open_stream(recipe):
        started = time.perf_counter()
        inputs, targets = batch.input_ids.to(work.device), batch.target_ids.to(work.device)
        for start in range(0, len(inputs), work.micro_batch_size):
            part = slice(start, start + work.micro_batch_size)
            with torch.autocast(work.device, torch.bfloat16):
                loss = model(inputs[part], targets[part])
            (loss * len(inputs[part]) / len(inputs)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        speeds.append(inputs.numel() / (time.perf_counter() - started))
    return speeds


def compare(work: Work, peak_tflops: float | None) -> None:
    width, on_gpu, medians = work.model.width, work.device == "cuda", []
    contenders = [
        ("lmprep gpt", lmprep_speeds, 4 * width**2 + 3 * width * work.model.ffn_width, 45),
        ("GPT-2", gpt2_speeds, 12 * width**2, None),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        recipe = write_recipe(work, Path(scratch))
        for name, speeds, block_weights, aim in contenders:
            medians.append(statistics.median(speeds(work, recipe)[WARMUP_STEPS:]))
            tflops = medians[-1] * work.flops_per_token(block_weights) / 1e12
            report(name, medians[-1], "tokens/s")
            report(name, tflops, "TFLOP/s")
            if peak_tflops:
                report(f"{name}, MFU", 100 * tflops / peak_tflops, "%", at_least=aim)
            if on_gpu:
                report(f"{name}, peak memory", torch.cuda.max_memory_allocated() / 1e9, "GB")
                torch.cuda.reset_peak_memory_stats()
    report("lmprep gpt against GPT-2", medians[0] / medians[1], "times the tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--smoke", action="store_true", help="a toy size on the CPU: checks only that this runs")
    add("--no-compile", action="store_true")
    add("--steps", type=int, default=15, help=f"timed steps, after {WARMUP_STEPS} of warm-up")
    add("--micro-batch-size", type=int, default=64, help="lower it for a GPU under 80 GB")
    add("--peak-tflops", type=float, help="dense bf16; known for the A100, H100 and H200")
    args = parser.parse_args()
    steps, compiled, peak = WARMUP_STEPS + args.steps, not args.no_compile, args.peak_tflops
    if args.smoke:
        print("A toy size on the CPU: these figures say nothing about a GPU.")
        work = Work("cpu", "tiny", 512, 32, 4, 2, steps, compiled)
    elif torch.cuda.is_available():
        print(name := torch.cuda.get_device_name())
        peak = peak or next((found for key, found in PEAK_TFLOPS.items() if key in name), None)
        if not peak:
            parser.error(f"the peak rate of {name} is unknown; give it with --peak-tflops")
        work = Work("cuda", "124m", 50_304, 1024, 512, args.micro_batch_size, steps, compiled)
    else:
        parser.error("there is no CUDA device; --smoke checks the script on the CPU")
    compare(work, peak)


if __name__ == "__main__":
    main()
