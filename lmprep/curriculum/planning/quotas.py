"""From weights to whole numbers of draws, in exact fractions. Mappings are in source order."""

from collections.abc import Mapping
from fractions import Fraction


def fill(
    total: int, weights: Mapping[str, Fraction], limits: Mapping[str, Fraction]
) -> dict[str, Fraction] | None:
    """Shares min(limit, theta * weight) that add up to `total`; None if the limits fall short.

    Clamping once and renormalising would push the clamped sources over their limits again.
    """
    shares: dict[str, Fraction] = {}
    left, weight_left = Fraction(total), sum(weights.values(), Fraction())
    for name in sorted(limits, key=lambda name: limits[name] / weights[name]):
        if weights[name] * left <= limits[name] * weight_left:
            break
        shares[name] = limits[name]
        left, weight_left = left - limits[name], weight_left - weights[name]
    if not weight_left:
        return None
    theta = left / weight_left
    return {name: shares[name] if name in shares else theta * weights[name] for name in weights}


def apportion(shares: Mapping[str, Fraction], room: Mapping[str, int]) -> dict[str, int]:
    """Round by largest remainder. A draw that a source has no room for goes to the next in line.

    Only if none has room does a quota exceed it, which the caller reports.
    """
    quotas = {name: min(int(share), room[name]) for name, share in shares.items()}
    line = sorted(shares, key=lambda name: -(shares[name] % 1))
    left = int(sum(shares.values())) - sum(quotas.values())
    while left:
        for name in ([name for name in line if quotas[name] < room[name]] or line)[:left]:
            quotas[name] += 1
            left -= 1
    return quotas
