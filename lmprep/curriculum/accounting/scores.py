"""Held-out scores, with the counts that they rest on, and their table. None of it needs torch."""

import math
from typing import NotRequired, TypedDict

from lmprep.progress import warn
from lmprep.tables import Table, figure

ALL = "(all)"
FEW_TOKENS = 1000


class SourceScore(TypedDict):
    """Logs of format version 1 have only the first three keys."""

    loss: float
    perplexity: float
    bits_per_byte: float | None
    tokens: NotRequired[int]  # the targets that were scored
    total_tokens: NotRequired[int]  # those that could have been
    documents: NotRequired[int | None]  # with a scored target; None without an index
    total_documents: NotRequired[int | None]
    bytes: NotRequired[int | None]  # of the scored text
    bytes_unknown: NotRequired[str]  # why `bytes` and `bits_per_byte` are None
    outside: NotRequired[bool]  # of a file in `eval.texts`


HeldOutScores = dict[str, SourceScore]


def score_of(nats: float, tokens: float, text_bytes: float | None) -> SourceScore:
    return {
        "loss": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, 700)),  # a diverged model must not overflow
        "bits_per_byte": nats / math.log(2) / text_bytes if text_bytes else None,
    }


def _sum(values: list[int | None]) -> int | None:
    return None if None in values else sum(filter(None, values))


def own_scores(scores: HeldOutScores) -> HeldOutScores:
    """Without outside texts, which have no say in the overall figure or in what a run keeps."""
    return {name: score for name, score in scores.items() if not score.get("outside")}


def overall_score(scores: HeldOutScores) -> SourceScore | None:
    """All held-out text as one. A sampled source weighs as much as if all of it were scored."""
    each = list(own_scores(scores).values())
    if not each or any("tokens" not in s or s["loss"] is None for s in each):
        return None
    nats = sum(s["loss"] * s["total_tokens"] for s in each)
    tokens = sum(s["total_tokens"] for s in each)
    sizes = [s["bytes"] * s["total_tokens"] / s["tokens"] for s in each if s["bytes"] is not None]
    overall: SourceScore = {
        **score_of(nats, tokens, sum(sizes) if len(sizes) == len(each) else None),
        "tokens": sum(s["tokens"] for s in each),
        "total_tokens": tokens,
        "documents": _sum([s["documents"] for s in each]),
        "total_documents": _sum([s["total_documents"] for s in each]),
        "bytes": _sum([s["bytes"] for s in each]),
    }
    if reasons := [s["bytes_unknown"] for s in each if "bytes_unknown" in s]:
        overall["bytes_unknown"] = reasons[0]
    return overall


def warn_of_few_tokens(scores: HeldOutScores) -> None:
    if few := [name for name, score in scores.items() if score["tokens"] < FEW_TOKENS]:
        warn(f"scored on fewer than {FEW_TOKENS:,} tokens, too few to rely on: {', '.join(few)}")


def _part_of(part: int | None, total: int | None) -> str:
    return "-" if part is None else f"all {part:,}" if part == total else f"{part:,} of {total:,}"


def scored_tokens(score: SourceScore) -> str:
    return _part_of(score.get("tokens"), score.get("total_tokens"))


def headline(score: SourceScore) -> str:
    """Bits per byte come first, since a loss per token compares with no other tokenizer's."""
    loss, basis = f"loss {score['loss']:.4f} per token", f"{scored_tokens(score)} tokens"
    if score["bits_per_byte"] is None:
        reason = score.get("bytes_unknown", "the tokens stand for no text")
        return f"{loss}, on {basis}; no bits per byte, as {reason}"
    return f"{score['bits_per_byte']:.4f} bits per byte ({loss}), on {basis}"


def _with_overall(scores: HeldOutScores) -> HeldOutScores:
    own, overall = own_scores(scores), overall_score(scores)
    return own | {ALL: overall} | scores if overall and len(own) > 1 else scores


def scores_table(scores: HeldOutScores, title: str, before: HeldOutScores | None = None) -> Table:
    """`before` adds the losses of the weights that the run started from."""
    earlier = {name: score["loss"] for name, score in _with_overall(before or {}).items()}
    rows = [
        [
            name,
            figure(score["bits_per_byte"]),
            figure(score["loss"]),
            figure(earlier.get(name)) if before else f"{score['perplexity'] or math.nan:.5g}",
            scored_tokens(score),
            _part_of(score.get("documents"), score.get("total_documents")),
        ]
        for name, score in _with_overall(scores).items()
    ]
    third = "at start" if before else "perplexity"
    return Table(["source", "bits/byte", "loss", third, "tokens", "documents"], rows, title)
