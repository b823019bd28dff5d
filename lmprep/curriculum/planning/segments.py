"""Lays a recipe's budget and phases out as segments, from the start or from an amendment."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

from lmprep.curriculum.order.packings.registry import PACKINGS
from lmprep.curriculum.order.plan import Plan, PlanSegment
from lmprep.curriculum.planning.quotas import apportion, fill
from lmprep.curriculum.recipe.settings import BUDGET_KEYS, DataSettings, Phase, exact
from lmprep.curriculum.recipe.tables import key_text
from lmprep.curriculum.recipe.training_settings import TrainSettings

_MOST_TOKENS = 10**18  # sample and draw numbers must fit 64 bits


@dataclass(frozen=True)
class PlanRequest:
    """What a recipe asks for after the steps that are done."""

    done: Plan  # every pin, but only the finished segments
    data: DataSettings
    phases: list[Phase]
    train: TrainSettings
    offered: frozenset[str]  # the sources in the recipe's folders, which `natural` means

    @property
    def budget_key(self) -> str:
        return next(key for key in BUDGET_KEYS if getattr(self.train, key) is not None)

    @cached_property
    def cursors(self) -> dict[str, int]:
        return self.done.cursors_at(self.done.steps)

    @property
    def samples_done(self) -> int:
        return sum(self.cursors.values()) * self.done.run_length

    def max_epochs(self, source: str) -> tuple[float, str]:
        """A source's cap, and the key that sets it."""
        epochs, is_own = self.data.cap(source, self.train.epochs)
        return epochs, key_text("data", *(("sources", source) if is_own else ()), "max_epochs")

    @cached_property
    def caps(self) -> dict[str, int]:
        """The draws that each source allows. An `epochs` budget is a cap too."""
        caps = {}
        for name in self.done.sources:
            epochs = exact(self.max_epochs(name)[0])
            caps[name] = int(min(epochs, self.train.epochs or epochs) * self.done.units(name))
        return caps

    def oversample_limits(self, sources: Iterable[str], draws: int) -> dict[str, Fraction]:
        """What `data.max_oversample` allows each of the sources that share these draws."""
        if not self.data.max_oversample:
            return {}
        tokens = {name: self.done.pin(name).available_tokens for name in sources}
        per_token = exact(self.data.max_oversample) * draws / sum(tokens.values())
        return {name: per_token * count for name, count in tokens.items()}

    def left_of_epochs(self, cursors: dict[str, int]) -> dict[str, int]:
        assert self.train.epochs
        wanted = {name: self.train.epochs * self.done.units(name) for name in self.natural}
        return {name: max(draws - cursors[name], 0) for name, draws in wanted.items()}

    @cached_property
    def natural(self) -> dict[str, Fraction]:
        sizes = {name: self.done.units(name) for name in self.done.sources if name in self.offered}
        return {name: Fraction(size) for name, size in sizes.items() if size}

    def weights(self, phase: Phase) -> dict[str, Fraction]:
        """Those above 0, in source order."""
        if not isinstance(given := phase.weights, dict):
            return self.natural
        return {name: exact(given[name]) for name in self.done.sources if given.get(name)}


@dataclass
class Layout:
    """New segments. They overdraw the sources in `short`, so that the need can be reported."""

    segments: list[PlanSegment] = field(default_factory=list)
    phases: list[int] = field(default_factory=list)  # each segment's number in the recipe
    short: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def lay_out(request: PlanRequest) -> Layout:
    layout = Layout(faults=_weight_faults(request) + _epochs_faults(request))
    if request.natural:
        ends = _phase_ends(request, _budget_steps(request, layout), layout)
        if not layout.faults:
            _fill_phases(request, ends, layout)
    return layout


def _weight_faults(request: PlanRequest) -> list[str]:
    done, faults = request.done, []
    for number, phase in enumerate(request.phases):
        for name in request.weights(phase):
            if not done.units(name):
                key, why = key_text("phase", number, "weights", name), _empty(request, name)
                faults.append(f"{key}: {why}, or leave the source out")
    if not request.natural:
        largest = max(sorted(request.offered), key=lambda n: done.pin(n).tokens, default=None)
        why = _empty(request, largest) if largest else "there are no sources"
        faults.append(f"data.seq_len: no source has a window: {why}")
    return faults


def _epochs_faults(request: PlanRequest) -> list[str]:
    """Whatever keeps an `epochs` budget from drawing every window exactly that often."""
    budget, faults = request.train.epochs, []
    if budget is None:
        return []
    if request.phases[-1].weights != "natural":
        faults.append(
            f'phase[{len(request.phases) - 1}].weights: should be "natural" with train.epochs, '
            "as the last phase takes what is left; or use train.tokens or train.steps"
        )
    for number, phase in enumerate(request.phases):
        faults += [
            f"{key_text('phase', number, 'weights', name)}: train.epochs covers only the sources "
            "in data.shards; list this one's folder there, or leave it out"
            for name in request.weights(phase)
            if name not in request.offered
        ]
    for name in request.natural:
        (cap, key), drawn = request.max_epochs(name), request.cursors[name]
        if cap < budget:
            faults.append(
                f"{key}: {cap:g} stops {name!r} short of train.epochs = {budget}; "
                "raise the cap to that, or lower the budget"
            )
        if drawn > budget * request.done.units(name):
            faults.append(
                f"train.epochs: {name!r} is already at {drawn / request.done.units(name):.2f} "
                "epochs; raise the budget, or use train.tokens or train.steps"
            )
    return faults


def _empty(request: PlanRequest, name: str) -> str:
    data = request.data
    return f"{name!r} {PACKINGS[data.packing].why_empty(request.done.pin(name), data)}"


def _budget_steps(request: PlanRequest, layout: Layout) -> int:
    """The plan's last step. Every budget counts from step 1."""
    train, done, length = request.train, request.done, request.done.run_length
    key, step_tokens = f"train.{request.budget_key}", train.batch_size * done.seq_len
    if train.epochs:
        draws = sum(request.left_of_epochs(request.cursors).values())
        more = -(-draws // train.batch_size) * length
    elif train.tokens:
        more = (train.tokens - request.samples_done * done.seq_len) // step_tokens
    else:
        more = (train.steps or 0) - done.steps
    steps = done.steps + more - more % length
    if steps <= done.steps:
        layout.faults.append(f"{key}: {_too_small(request)}")
    elif steps * step_tokens > _MOST_TOKENS:
        layout.faults.append(f"{key}: a run holds at most 10^18 tokens; lower the budget")
    elif train.steps and steps != train.steps:
        layout.warnings.append(
            f"{key}: the run ends at step {steps:,}, a multiple of data.stream_windows = {length}"
        )
    return steps


def _too_small(request: PlanRequest) -> str:
    done, batch_size = request.done, request.train.batch_size
    if done.steps:
        return f"the budget counts from step 1, and {done.steps:,} steps have used it up; raise it"
    tokens = batch_size * done.seq_len * done.run_length
    if done.run_length > 1:
        return (
            f"streams need {done.run_length} steps ({tokens:,} tokens) or more; raise the budget, "
            "or lower data.stream_windows"
        )
    return f"one step takes {tokens:,} tokens; raise the budget, or lower train.batch_size"


def _phase_ends(request: PlanRequest, steps: int, layout: Layout) -> list[int]:
    """Each phase's last step; for one that is over, the steps that are done."""
    done, batch_size = request.done, request.train.batch_size
    if steps <= done.steps:
        return []
    # `until` is a fraction of the budget in its own unit. The two ways differ only after a change
    # of batch size, when fractions of the steps could bring back a finished phase.
    past = (
        Fraction(done.steps) if request.train.steps else Fraction(request.samples_done, batch_size)
    )
    ends = []
    for phase in request.phases[:-1]:
        more = exact(phase.until or 0) * (past + steps - done.steps) - past
        ends.append(done.steps + more // done.run_length * done.run_length)
    ends.append(steps)
    for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start == end and (end > done.steps or not done.steps):
            unit = f", in multiples of {done.run_length}" if done.run_length > 1 else ""
            layout.faults.append(
                f"phase[{number}].until: the phase {request.phases[number].name!r} is empty in a "
                f"run of {steps:,} steps{unit}; widen it, remove it, or raise the budget"
            )
    return [max(end, done.steps) for end in ends]


def _fill_phases(request: PlanRequest, ends: list[int], layout: Layout) -> None:
    length, batch_size = request.done.run_length, request.train.batch_size
    cursors = dict(request.cursors)
    demand = {name: Fraction(draws) for name, draws in cursors.items()}  # as if nothing rounded
    for number, (start, end) in enumerate(zip([request.done.steps, *ends], ends, strict=False)):
        if start == end:
            continue
        phase = request.phases[number]
        weights = request.weights(phase)
        if request.train.epochs and end == ends[-1]:
            quotas = request.left_of_epochs(cursors)
        else:
            draws = (end - start) // length * batch_size
            quotas = _quotas(request, number, draws, cursors, demand, layout)
        total = sum(weights.values())
        segment = PlanSegment(
            name=str(phase.name),
            first_step=start + 1,
            last_step=end,
            batch_size=batch_size,
            first_sample=sum(cursors.values()) * length,
            quotas=quotas,
            cursors={name: cursors[name] for name in quotas},
            requested={name: float(weight / total) for name, weight in weights.items()},
        )
        layout.segments.append(segment)
        layout.phases.append(number)
        for name, quota in quotas.items():
            cursors[name] += quota
            if quota and cursors[name] > request.caps[name] and name not in layout.short:
                layout.short.append(name)


def _quotas(
    request: PlanRequest,
    number: int,
    draws: int,
    cursors: dict[str, int],
    demand: dict[str, Fraction],
    layout: Layout,
) -> dict[str, int]:
    """Share out the draws of phase `number`, and add its exact shares to `demand`."""
    phase = request.phases[number]
    weights = request.weights(phase)
    room = {name: max(request.caps[name] - cursors[name], 0) for name in weights}
    limits = request.oversample_limits(weights, draws)
    asked = fill(draws, weights, limits)
    assert asked, "max_oversample is at least 1"
    shares = asked
    if request.data.on_exhausted == "rebalance":
        limits = {n: min(Fraction(room[n]), limits.get(n, Fraction(draws))) for n in room}
        shares = fill(draws, weights, limits) or asked
    for name, share in shares.items():
        demand[name] += share
        allowed = max(request.caps[name], request.cursors[name])
        if int(demand[name]) > allowed and share > room[name]:
            room[name] = draws  # more than rounding, so let the overdraft show
    quotas = apportion(shares, room)
    for name, quota in quotas.items():
        key = key_text("phase", number, "weights", name)
        if asked[name] - shares[name] >= 1:
            layout.warnings.append(
                f"{key}: {name!r} reaches its cap, so its share of {phase.name!r} falls from "
                f"{float(asked[name] / draws):.1%} to {quota / draws:.1%}"
            )
        elif not quota:
            layout.warnings.append(
                f"{key}: {name!r} gets no samples in {phase.name!r}, as its weight rounds to 0 of "
                f"{draws:,} draws; raise the weight or the budget"
            )
    return quotas
