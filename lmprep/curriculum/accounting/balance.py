"""A run's ledger, and what follows from it: repeats, and the balance from rows to tokens."""

from collections import Counter

from lmprep.curriculum.accounting.ledger import Ledger, ledger_at
from lmprep.curriculum.accounting.record import Accounted, open_accounted
from lmprep.curriculum.accounting.run_folder import ShardPaths
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.shards.manifest import SPLITS
from lmprep.storage.files import StrPath


def ledger(run: StrPath, *, step: int | None = None, shards: ShardPaths = ()) -> Ledger:
    """What a run's latest weights have seen of each source, or had seen after `step` steps."""
    return ledger_of(open_accounted(run, shards), step)


def ledger_of(run: Accounted, step: int | None = None) -> Ledger:
    if step is not None and not 0 <= step <= run.step:
        raise LmprepError(
            f"{run.folder} has a checkpoint up to step {run.step:,}; choose a step from 0 to "
            "that, or see the whole plan with `lmprep plan`"
        )
    return ledger_at(run.curriculum, run.step if step is None else step, run.skipped)


def times_seen(curriculum: Curriculum, ledger: Ledger, source: str) -> dict[int, int]:
    """How many of a source's trainable tokens were sampled 0, 1, 2... times."""
    plan, account, seen = curriculum.plan, ledger["sources"][source], Counter[int]()

    def spread(draws: int, units: int, tokens_each: int) -> None:
        epochs, ahead = divmod(draws, max(units, 1))
        seen[epochs] += (units - ahead) * tokens_each
        seen[epochs + 1] += ahead * tokens_each

    # In the middle of a run of windows, the draws under way have reached only its first `part`.
    if part := ledger["steps"] % plan.run_length:
        for step, windows in (
            (ledger["steps"], part),
            (ledger["steps"] - part, plan.run_length - part),
        ):
            spread(plan.cursors_at(step)[source], plan.units(source), windows * plan.seq_len)
    else:
        spread(account["sampled_tokens"], account["available_tokens"], 1)
    return {times: tokens for times, tokens in sorted(seen.items()) if tokens}


def token_balance(curriculum: Curriculum, source: str) -> dict[str, int]:
    """Where the tokens of a source's shards went. The first entry is the sum of the others."""
    pin, shards = curriculum.plan.pin(source), curriculum.shards_of(source)
    for split in SPLITS:  # other shards in their place would give figures that mean nothing
        curriculum.sequence(source, split)
    stored = shards.sequence(source).tokens + shards.sequence(source, "val").tokens
    return {
        "stored": stored,
        "held out": pin.val_tokens + pin.tail_tokens,
        "edge": pin.edge_tokens,
        "too short": pin.short_tokens,
        "cropped": pin.cropped_tokens,
        "appended later": stored - pin.tokens - pin.val_tokens,
        "trainable": pin.available_tokens,
    }
