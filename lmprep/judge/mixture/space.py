"""The mixtures that one phase of the full run may have, under its caps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.quotas import apportion, fill
from lmprep.curriculum.planning.segments import PlanRequest
from lmprep.errors import LmprepError, suggest

Weights = dict[str, float]

_DECIMALS = (4, 6)
_LEAST_SHARE = 0.01  # of an even one; for a proxy, since no law tells much about a share of 0


@dataclass(frozen=True)
class MixtureSpace:
    phase: int  # its number in the recipe
    name: str
    draws: int
    sizes: dict[str, int]  # the draws of one epoch, for each source that the phase weights
    room: dict[str, int]  # the most draws that each may have

    @classmethod
    def of(cls, full: Curriculum, phase: str | None) -> "MixtureSpace":
        """By default the longest phase. The others keep the draws that they have now."""
        recipe, plan = full.recipe, full.plan
        if recipe.train.epochs:
            raise LmprepError(
                "train.epochs fixes how much of each source is drawn, which leaves nothing to "
                "search; give the recipe train.tokens or train.steps"
            )
        names = [segment.name for segment in plan.segments]
        if phase is not None and phase not in names:
            raise LmprepError(f"--phase: the recipe has no {phase!r}; {suggest(phase, names)}")
        named = (n for n, name in enumerate(names) if phase in (None, name))  # names may repeat
        number = max(named, key=lambda n: plan.segments[n].draws)
        own, others = plan.segments[number], [*plan.segments[:number], *plan.segments[number + 1 :]]
        request = PlanRequest(
            plan, recipe.data, recipe.phase, recipe.train, frozenset(plan.sources)
        )
        room = {}
        for name in own.requested:
            elsewhere = [segment.quotas[name] for segment in others if name in segment.quotas]
            rounding = max(len(elsewhere) - 1, 0)  # the planner adds up their exact shares
            room[name] = max(request.caps[name] - sum(elsewhere) - rounding, own.quotas[name])
        for name, limit in request.oversample_limits(room, own.draws).items():
            room[name] = min(room[name], math.ceil(limit))
        if len(room := {name: min(most, own.draws) for name, most in room.items() if most}) < 2:
            raise LmprepError(f"the phase {own.name!r} draws on one source; weight two or more")
        if sum(room.values()) - own.draws < own.draws / 100:
            raise LmprepError(
                f"the phase {own.name!r} needs nearly all that its sources' caps allow, so its "
                "weights have no room to move; lower the budget, or raise data.max_epochs"
            )
        return cls(number, own.name, own.draws, {name: plan.units(name) for name in room}, room)

    @property
    def sources(self) -> list[str]:
        return list(self.room)

    @property
    def caps(self) -> Weights:
        return {name: most / self.draws for name, most in self.room.items()}

    def within_caps(self, wishes: Mapping[str, float]) -> Weights:
        """Weights as near these as the caps allow, in as few decimals as keep them under those."""
        wanted = {name: Fraction(max(float(wishes[name]), 1e-12)) for name in self.room}
        for parts in (10**decimals for decimals in _DECIMALS):
            room = {name: most * parts // self.draws for name, most in self.room.items()}
            if min(room.values()) >= 10 and sum(room.values()) >= parts:
                break
        shares = fill(parts, wanted, {name: Fraction(most) for name, most in room.items()})
        assert shares, "the caps leave room"
        return {name: count / parts for name, count in apportion(shares, room).items()}

    @property
    def natural(self) -> Weights:
        return self.within_caps(self.sizes)

    @property
    def uniform(self) -> Weights:
        return self.within_caps(dict.fromkeys(self.room, 1))

    def sampled(self, seed: int, number: int) -> Weights:
        """The weights of one proxy. They do not depend on how many there are."""
        chance = np.random.default_rng([seed, number])
        centre = self.within_caps({name: size**0.25 for name, size in self.sizes.items()})
        spread = np.array(list(centre.values())) * len(centre) * 2 ** chance.uniform(-0.5, 1.5)
        shares = chance.dirichlet(spread + 1e-3).clip(_LEAST_SHARE / len(centre))
        return self.within_caps(dict(zip(centre, shares, strict=True)))
