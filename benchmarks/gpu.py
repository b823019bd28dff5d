"""Checks lmprep on a GPU, and writes one table: the CUDA tests, and the speed of each family.

Each family goes through `lmprep train` with its default settings, on random tokens, which cost
what text does. Beside them runs GPT-2 in a plain compiled loop, as nanoGPT trains it. Every part
has a limit of time, and one that fails or reaches it says so in its row.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

import lmprep
from benchmarks import gpt2
from benchmarks.harness import random_shards
from lmprep.curriculum.accounting.run_logs import METRICS_NAME, read_log
from lmprep.models.registry import resolve_model
from lmprep.models.trident.settings import SYMBOLS
from lmprep.train.devices.parallel import DTYPES, choose_precision
from lmprep.train.monitor.utilisation import peak_flops

STEPS, WARM_UP_STEPS = 10, 2  # the first ones compile, and are not counted
TEST_SECONDS = 150
COLUMNS = ["What", "Batch", "Tokens/s", "TFLOP/s", "Utilisation", "Waiting for data", "Notes"]

Line = dict[str, Any]  # of `metrics.jsonl`


class Work(NamedTuple):
    family: str
    preset: str
    vocab_size: int
    batch_size: int
    seq_len: int
    seconds: int

    def tiny(self) -> "Work":
        vocab_size = min(self.vocab_size, 300)
        return Work(self.family, "tiny", vocab_size, 2, 32, 10 * self.seconds)


# With the tests', the limits add up to under 8 minutes.
GPT = Work("gpt", "124m", 50_257, 256, 1024, 90)
BASELINE = GPT._replace(vocab_size=50_304, seconds=80)  # nanoGPT pads its vocabulary
OTHERS = [
    Work("mamba", "70m", 50_257, 16, 1024, 35),
    Work("neon", "39m", 50_257, 64, 512, 35),
    Work("symboliclight", "194m", 50_257, 16, 512, 35),
    Work("trident", "micro", SYMBOLS, 16, 512, 35),
]


def run_python(*words: object, seconds: int) -> tuple[list[str], str]:
    """The lines of its output, and what went wrong, if anything did."""
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, words)]
        try:
            code = subprocess.run(command, stdout=output, stderr=output, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            code = None
        output.seek(0)
        lines = output.read().strip().splitlines() or [""]
    if code is None:
        return lines, f"stopped at its limit of {seconds} s"
    if code:
        print(*lines[-40:], sep="\n", file=sys.stderr)
    return lines, f"FAILED: {lines[-1]}" if code else ""


def speed_row(name: str, work: Work, steps: list[Line], notes: list[str]) -> list[str]:
    def median(key: str, style: str, unit: float = 1) -> str:
        values = [line[key] for line in steps[WARM_UP_STEPS:] if line.get(key) is not None]
        return format(statistics.median(values) / unit, style) if values else ""

    if len(steps) <= WARM_UP_STEPS:
        notes = [*notes, "FAILED to time a step"]
    figures = [median("tokens_per_second", ",.0f"), median("flops_per_second", ".3g", 1e12)]
    figures += [median("utilisation", ".1%"), median("data_wait", ".1%")]
    return [name, f"{work.batch_size} x {work.seq_len}", *figures, "; ".join(filter(None, notes))]


def family_row(work: Work, device: str) -> list[str]:
    """The recipe says only what to train on, for how long, and to log each step."""
    with tempfile.TemporaryDirectory() as scratch:
        tokens = (STEPS + 1) * work.batch_size * work.seq_len
        random_shards(Path(scratch), vocab_size=work.vocab_size, tokens=tokens)
        recipe, run = Path(scratch, "recipe.toml"), Path(scratch, "run")
        recipe.write_text(f"""
            data = {{ shards = "shards", seq_len = {work.seq_len} }}
            model = {{ family = "{work.family}", preset = "{work.preset}" }}
            train = {{ steps = {STEPS}, batch_size = {work.batch_size}, device = "{device}" }}
            log = {{ every_steps = 1 }}
        """)
        said, fault = run_python("-m", "lmprep", "train", recipe, "-o", run, seconds=work.seconds)
        steps = read_log(run / METRICS_NAME)
    choices = [
        line.partition("; ")[2] for line in said if "parameters; " in line or " fit " in line
    ]
    return speed_row(f"{work.family} {work.preset}", work, steps, [*choices, fault])


def plain_loop(work: Work, device: torch.device) -> None:
    """Print a line for each step. Like lmprep's default, it compiles on a GPU only."""
    sizes = resolve_model({"preset": work.preset}).model_dump(include={"width", "layers", "heads"})
    model = gpt2.Gpt2(work.vocab_size, work.seq_len, **sizes).to(device)
    optimizer, dtype = gpt2.adamw(model, 6e-4), DTYPES[choose_precision("auto", device)]
    weights = sum(p.numel() for p in model.parameters()) - model.positions.weight.numel()
    token_flops = 6 * weights + 12 * sizes["layers"] * sizes["width"] * work.seq_len
    rows, peak = work.batch_size, None
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
        model.compile()
        memory = torch.cuda.get_device_properties(device).total_memory
        rows = 64 if memory > 70e9 else 16 if memory > 20e9 else 4
        peak = peak_flops(torch.cuda.get_device_name())
    for _ in range(STEPS):
        started = time.perf_counter()
        batch = torch.randint(work.vocab_size, (work.batch_size, work.seq_len + 1), device=device)
        for ids in batch.split(rows):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())
            (loss * len(ids) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        speed = work.batch_size * work.seq_len / (time.perf_counter() - started)
        line = {"tokens_per_second": speed, "flops_per_second": speed * token_flops}
        print(json.dumps(line | {"utilisation": peak and speed * token_flops / peak}), flush=True)


def baseline_row(work: Work, device: str) -> list[str]:
    flags = ["--device", device, "--plain-loop"]
    said, fault = run_python("-m", "benchmarks.gpu", *flags, seconds=work.seconds)
    steps = [json.loads(line) for line in said if line.startswith('{"tokens_per_second"')]
    return speed_row(f"GPT-2 {work.preset}, plain loop", work, steps, ["adamw", fault])


def tests_row() -> list[str]:
    words = ["-m", "pytest", "--quiet", "--tb=short", "tests/train/test_gpu.py"]
    said, fault = run_python(*words, seconds=TEST_SECONDS)
    return ["CUDA tests", *[""] * 5, fault if "FAILED" in fault else f"{said[-1]} {fault}".strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--plain-loop", action="store_true", help="run only the baseline's steps")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. `make gpu-check DEVICE=cpu` runs this at a tiny size")
    baseline, *families = (w if on_gpu else w.tiny() for w in (BASELINE, GPT, *OTHERS))
    if args.plain_loop:
        return plain_loop(baseline, torch.device(args.device))
    name = torch.cuda.get_device_name() if on_gpu else "A CPU, which says nothing about a GPU"
    lines = [f"{name}; lmprep {lmprep.__version__}, torch {torch.__version__}", ""]
    print(*lines, sep="\n")

    def add(cells: list[str]) -> None:
        lines.append(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |")
        print(lines[-1], flush=True)
        args.out.write_text("\n".join(lines) + "\n")

    add(COLUMNS)
    add(["---"] * len(COLUMNS))
    add(baseline_row(baseline, args.device))
    for work in families:
        add(family_row(work, args.device))
    add(tests_row())
    print(f"\nThis table is in {args.out}")
    sys.exit(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    main()
