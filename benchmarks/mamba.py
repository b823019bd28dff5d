"""A Mamba training step (forward, backward, AdamW) against mambapy's parallel scan."""

import argparse
import json
import statistics
import sys
import time
from functools import partial

from benchmarks.harness import argument_parser, in_turns, measure, median_ratio, report

VOCAB_SIZE = 4096
# Width, layers, rows, positions and timed steps. The second is two blocks of the `70m` preset.
SIZES = {"small": (128, 2, 16, 128, 8), "wide": (768, 2, 2, 1024, 2)}


def contender(name: str, size: str) -> None:
    """Print the median step time and the last loss. Both sides start from the same weights."""
    import torch
    import torch.nn.functional as F
    from mambapy.mamba import Mamba, MambaConfig

    from lmprep.models.building import build_model
    from lmprep.models.registry import resolve_model

    width, layers, rows, positions, steps = SIZES[size]
    torch.manual_seed(0)
    settings = resolve_model({"family": "mamba", "preset": "70m", "width": width, "layers": layers})
    model = build_model(settings, vocab_size=VOCAB_SIZE, seq_len=positions, eod_id=None)
    ids = torch.randint(VOCAB_SIZE, (rows, positions + 1))
    inputs, targets = ids[:, :-1], ids[:, 1:]
    if name == "mambapy":  # its own language model has an untied head, so only its blocks are used
        blocks = Mamba(MambaConfig(d_model=width, n_layers=layers, pscan=True))
        blocks.layers.load_state_dict(model.layers.state_dict())
        model.layers = blocks

    def loss() -> torch.Tensor:
        if name == "lmprep":
            return model(inputs, targets).loss_sum / targets.numel()
        hidden = model.norm_f(model.layers(model.embeddings(inputs)))
        return F.cross_entropy(
            F.linear(hidden, model.embeddings.weight).flatten(0, 1), targets.flatten()
        )

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    seconds, losses = [], []
    for _ in range(1 + steps):
        started = time.perf_counter()
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        losses.append(value.item())
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"seconds": statistics.median(seconds[1:]), "loss": losses[-1]}))


def compare(size: str, runs: int) -> None:
    peaks: dict[str, list[float]] = {"lmprep": [], "mambapy": []}
    losses = {}

    def turn(name: str) -> float:
        cost = measure(sys.executable, "-m", "benchmarks.mamba", "--contender", name, size)
        result = json.loads(cost.stdout)
        peaks[name].append(cost.peak_bytes)
        losses[name] = result["loss"]
        return float(result["seconds"])

    print("{}: width {}, {} layers, {} rows of {} tokens".format(size, *SIZES[size]))
    seconds = in_turns({name: partial(turn, name) for name in peaks}, runs)
    if abs(losses["lmprep"] - losses["mambapy"]) > 1e-3:
        raise SystemExit(f"the two did not learn the same: final losses {losses}")
    for name, values in peaks.items():
        print(f"  {name}: {statistics.median(values) / 1e6:.0f} MB at the process's peak")
    speed = median_ratio(seconds["mambapy"], seconds["lmprep"])
    report(f"{size}, speed against mambapy", speed, "times", at_least=1)
    report(f"{size}, memory against mambapy", median_ratio(*peaks.values()), "times", at_most=1)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--contender", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        contender(*args.contender)
    else:
        for size in SIZES:
            compare(size, args.runs)


if __name__ == "__main__":
    main()
