"""Whether the mixture that `mix` proposes beats the natural and the uniform one in a longer run.

The full run is four times a proxy, and the cap of `translation` binds. Each mixture is trained on
three new seeds, and `compare` scores all nine runs. Everything is kept in WORK/mixture/, so the
benchmark can be stopped and continued.
"""

import argparse
import contextlib
import io
import json
import statistics

import lmprep
from benchmarks.harness import argument_parser, prepared_shards, report

RECIPE = """
[data]
shards = {shards}
seq_len = 64
sources = {{ translation = {{ max_epochs = 0.05 }} }}

[model]
width = 64
layers = 2
heads = 2

[train]
tokens = {tokens}
batch_size = 16
device = "cpu"

[eval]
windows = 64
"""
SEEDS = (11, 12, 13)


def search_and_compare(args: argparse.Namespace) -> None:
    shards, work = prepared_shards(args, 2048), args.work / "mixture"
    work.mkdir(exist_ok=True)
    recipe = work / "recipe.toml"
    path = json.dumps(str(shards.resolve()))
    recipe.write_text(RECIPE.format(shards=path, tokens=4 * args.proxy_tokens))
    found = lmprep.mix(recipe, work / "search", proxy_tokens=args.proxy_tokens)
    report("fit", found["fit"])
    runs = {}
    for name, mixture in found["confirmations"].items():
        print(name, mixture["weights"], f"{found['confirmed'][name]:.4f} as a proxy")
        for seed in SEEDS:
            runs[name, seed] = work / f"{name}-{seed}"
            overrides = {"seed": seed, "phase[0].weights": mixture["weights"], "eval.windows": 8}
            lmprep.train_model(recipe, runs[name, seed], overrides=overrides)
    scored = lmprep.compare(list(runs.values()), windows=500)["runs"]
    means = {
        key: statistics.fmean(score["bits_per_byte"] for score in entry["sources"].values())
        for key, entry in zip(runs, scored, strict=True)
    }
    for name in found["confirmed"]:
        print(f"{name}, mean bits per byte by seed:", *(f"{means[name, s]:.4f}" for s in SEEDS))
    for name in ("natural", "uniform"):
        gain = statistics.fmean(means[name, seed] - means["proposed", seed] for seed in SEEDS)
        report(f"gain over {name}", gain, "bits per byte", at_least=0)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--proxy-tokens", type=int, default=102_400)
    args = parser.parse_args()
    with contextlib.redirect_stderr(io.StringIO()):  # the logs of 33 runs would bury the figures
        search_and_compare(args)


if __name__ == "__main__":
    main()
