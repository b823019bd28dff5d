"""What the benchmarks share: flags, inputs, timing in turns, and printing against a target."""

import argparse
import compileall
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# A child's peak memory starts from its parent's, so a small launcher stands between the two.
_LAUNCHER = """
import json, os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
with open(sys.argv[1], "w") as file:
    json.dump([time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak], file)
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # of the largest single process
    stdout: str

    def followed_by(self, other: "Cost") -> "Cost":
        return Cost(
            self.seconds + other.seconds,
            self.cpu_seconds + other.cpu_seconds,
            max(self.peak_bytes, other.peak_bytes),
            self.stdout + other.stdout,
        )


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--data", type=Path, default=Path("bench-data/raw"), help="a Parquet folder per source")
    add("--work", type=Path, default=Path("bench-data/work"), help="scratch space, kept for reuse")
    add("--runs", type=int, default=3, help="turns for each contender")
    return parser


def measure(*command: object, env: Mapping[str, str] | None = None) -> Cost:
    """Run a whole process, start-up included."""
    words = [str(word) for word in command]
    with tempfile.NamedTemporaryFile("r") as usage:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _LAUNCHER, usage.name, *words],
            capture_output=True,
            text=True,
            env=env,
        )
        if done.returncode:
            raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
        seconds, cpu_seconds, peak_bytes = json.load(usage)
    return Cost(seconds, cpu_seconds, peak_bytes, done.stdout)


@functools.cache
def _compile_bytecode() -> None:
    """pip did this for the peers. A checkout under PYTHONDONTWRITEBYTECODE never gets any."""
    compileall.compile_dir(Path(__file__).parents[1] / "lmprep", quiet=1)


def lmprep(*arguments: object, python: object = sys.executable) -> Cost:
    _compile_bytecode()
    return measure(python, "-m", "lmprep", *arguments)


def _inputs(args: argparse.Namespace, sources: Sequence[str]) -> tuple[str, list[str]]:
    """Those of `sources` that the data has, so that any Parquet folder can be measured."""
    present = [source for source in sources if (args.data / source).is_dir()]
    inputs = [f"{source}={args.data / source}" for source in present]
    return "-".join(present) or "all", inputs or [str(args.data)]


def prepared_corpus(args: argparse.Namespace, sources: Sequence[str] = ()) -> Path:
    """A corpus of the named sources, or of all. Like the next two, it is made only once."""
    name, inputs = _inputs(args, sources)
    out: Path = args.work / f"corpus-{name}"
    lmprep("ingest", *inputs, "-o", out)
    return out


def prepared_tokenizer(
    args: argparse.Namespace, vocab_size: int, sources: Sequence[str] = (), model_type: str = "bpe"
) -> Path:
    out: Path = args.work / f"tokenizer-{_inputs(args, sources)[0]}-{model_type}{vocab_size}"
    flags = ["--vocab-size", vocab_size, "--model-type", model_type, "--sample-bytes", "30MB"]
    lmprep("tokenize", prepared_corpus(args, sources), "-o", out, *flags)
    return out


def prepared_shards(args: argparse.Namespace, vocab_size: int, sources: Sequence[str] = ()) -> Path:
    """Shards from a BPE tokenizer of `vocab_size` pieces, or from bytes if that is 0."""
    out: Path = args.work / f"shards-{_inputs(args, sources)[0]}-{vocab_size or 'bytes'}"
    tokenizer = prepared_tokenizer(args, vocab_size, sources) if vocab_size else "bytes"
    lmprep("shard", prepared_corpus(args, sources), "--tokenizer", tokenizer, "-o", out)
    return out


def random_shards(folder: Path, *, vocab_size: int, tokens: int) -> None:
    """`folder`/shards, of random ids: a step on those costs what one on text does."""
    ids = np.random.default_rng(0).integers(vocab_size, size=tokens, dtype=np.uint16)
    ids.tofile(folder / "random.bin")
    flags = ["--dtype", "uint16", "--vocab-size", vocab_size]
    lmprep("import", folder / "random.bin", "-o", folder / "shards", *flags)


def in_turns(contenders: Mapping[str, Callable[[], float]], runs: int) -> dict[str, list[float]]:
    """Each contender's seconds. Taking turns spreads any drift of the machine over all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            seconds[name].append(contender())
    for name, times in seconds.items():
        spread = f"{min(times):.4g} to {max(times):.4g}"
        print(f"  {name}: {statistics.median(times):.4g} s ({spread})", flush=True)
    return seconds


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median over turns of one contender's figure divided by another's."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def report(
    label: str,
    value: float,
    unit: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print a figure, and whether it meets its target. A miss is a result, not an error."""
    verdict = ""
    if at_least is not None:
        verdict = f" (at least {at_least:g}: {'met' if value >= at_least else 'MISSED'})"
    if at_most is not None:
        verdict = f" (at most {at_most:g}: {'met' if value <= at_most else 'MISSED'})"
    print(f"{label}: {value:.4g}{' ' + unit if unit else ''}{verdict}", flush=True)
