"""The page for a mixture search."""

from pathlib import Path
from statistics import fmean
from typing import cast

from lmprep.curriculum.accounting.search_folder import SearchManifest
from lmprep.judge.mixture.results import EFFECT_STEP, MixResult, confirmed_table, weights_table
from lmprep.tables import Table, figure
from lmprep.tools.report import charts
from lmprep.tools.report.markup import Html, facts, remark, section, table


def _fit_charts(result: MixResult) -> list[Html]:
    proxies, targets = result["proxies"], result["targets"]
    means = [(fmean(p["measured"].values()), fmean(p["predicted"].values())) for p in proxies]
    figures = [charts.agreement_chart(f"Mean of the targets (fit {result['fit']:.2f})", means)]
    for name in list(targets)[: charts.MOST_CHARTS] if len(targets) > 1 else ():
        points = [(proxy["measured"][name], proxy["predicted"][name]) for proxy in proxies]
        figures.append(charts.agreement_chart(f"{name} (fit {targets[name]['fit']:.2f})", points))
    return figures


def search_body(folder: Path) -> list[Html]:
    result = cast(MixResult, SearchManifest.read(folder).result)
    sources, proxies = list(result["weights"]), result["proxies"]
    head = {
        "phase": result["phase"],
        "proxies": len(proxies),
        "tokens of each": result["proxy_tokens"],
        "fit": f"{result['fit']:.2f}",
    }
    effects = {name: target["effects"] for name, target in result["targets"].items()}
    exact = [[source, *(f"{e[source]:+.4f}" for e in effects.values())] for source in sources]
    about = (
        f"The change in bits per byte when a source gets {EFFECT_STEP:.0%} of the proposed mixture "
        "from all sources in proportion, caps aside. Blue is better."
    )
    rows = [
        [
            Path(proxy["run"]).name,
            *(f"{proxy['weights'][source]:.1%}" for source in sources),
            *(figure(fmean(scores.values())) for scores in (proxy["measured"], proxy["predicted"])),
        ]
        for proxy in proxies
    ]
    return [
        facts(head),
        *(remark(f"Warning: {message}.") for message in result["warnings"]),
        section("Proposal", table(weights_table(result)), table(confirmed_table(result))),
        section(
            "What each source does",
            charts.effects_chart(effects, about),
            table(Table(["source", *effects], exact, "The same, in figures")),
        ),
        section(
            "Predicted against measured",
            remark("Each proxy is predicted by laws that were fitted to the others."),
            *_fit_charts(result),
        ),
        section(
            "Proxies", table(Table(["run", *sources, "measured", "predicted"], rows, "Mixtures"))
        ),
    ]
