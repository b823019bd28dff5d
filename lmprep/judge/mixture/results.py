"""What `mix` returns, its tables, and its verdict in words. None of it needs torch."""

from typing import TypedDict

from lmprep.tables import Table, figure

POOR_FIT = 0.7
EFFECT_STEP = 0.1
MEAN = "(mean)"

Scores = dict[str, float]  # by target


class ProxyResult(TypedDict):
    run: str  # below the search's folder
    weights: dict[str, float]  # as it drew them
    measured: Scores
    predicted: Scores  # by laws that were fitted without it


class TargetResult(TypedDict):
    measure: str  # bits_per_byte; or loss, for a source whose bytes are not known
    fit: float
    effects: dict[str, float]  # of giving each source EFFECT_STEP of the proposed mixture


class Confirmation(TypedDict):
    run: str
    weights: dict[str, float]
    measured: Scores


class MixResult(TypedDict):
    weights: dict[str, float]
    fit: float  # the correlation of predicted and measured means, each proxy left out in turn
    confirmed: dict[str, float]  # the targets' mean for proposed, natural and uniform
    phase: str
    caps: dict[str, float]  # the largest weight that the full run allows
    proxy_tokens: int
    targets: dict[str, TargetResult]
    proxies: list[ProxyResult]
    confirmations: dict[str, Confirmation]
    warnings: list[str]


def doubts(fit: float, confirmed: dict[str, float]) -> list[str]:
    found = []
    if fit < POOR_FIT:
        found.append(
            f"the fit is poor ({fit:.2f}): the laws do not predict the proxies, so do not trust "
            "the weights. Try more --runs, more --proxy-tokens, or a higher eval.windows"
        )
    if better := [name for name, mean in confirmed.items() if mean < confirmed["proposed"]]:
        margins = (f"{n} by {confirmed['proposed'] - confirmed[n]:.4f}" for n in better)
        found.append(f"the proposed mixture lost on the new seed, to {' and to '.join(margins)}")
    return found


def weights_table(result: MixResult) -> Table:
    mixtures = result["confirmations"]
    rows = [
        [
            source,
            *(f"{each['weights'][source]:.2%}" for each in mixtures.values()),
            f"{cap:.2%}",
            "at its cap" if cap < 1 and result["weights"][source] > 0.99 * cap else "",
        ]
        for source, cap in result["caps"].items()
    ]
    return Table(["source", *mixtures, "cap", ""], rows, f"Weights of {result['phase']}")


def confirmed_table(result: MixResult) -> Table:
    mixtures = result["confirmations"]
    rows = [
        [
            name + " (loss)" * (target["measure"] == "loss"),
            *(figure(each["measured"][name]) for each in mixtures.values()),
            f"{target['fit']:.2f}",
        ]
        for name, target in result["targets"].items()
    ]
    rows.append([MEAN, *map(figure, result["confirmed"].values()), f"{result['fit']:.2f}"])
    title = f"Bits per byte after {result['proxy_tokens']:,} tokens, on one new seed"
    return Table(["target", *mixtures, "fit"], rows, title)
