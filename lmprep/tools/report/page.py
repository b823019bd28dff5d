"""Choose what a report shows, and write it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict

from lmprep.curriculum.accounting.run_folder import ShardPaths
from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.inputs.options import as_list
from lmprep.storage.files import StrPath, write_atomic
from lmprep.tools.inspection import kind_of
from lmprep.tools.report import markup
from lmprep.tools.report.data import corpus_body, shards_body
from lmprep.tools.report.overlay import overlay_body
from lmprep.tools.report.runs import plan_body, run_body
from lmprep.tools.report.search import search_body


class WrittenReport(TypedDict):
    kind: str  # of what it is about
    report: str  # its path


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return markup.GENERATOR.encode() in file.read(1000)


def report(
    path: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    shards: ShardPaths = (),
    examples: StrPath | None = None,
) -> WrittenReport:
    """Write one self-contained HTML page about a run, a recipe, a corpus, shards or a search.

    Several runs are laid over each other. It shows no document's text, unless `examples` names the
    corpus that `path` was curated from.
    """
    paths = list(map(Path, as_list(path)))
    if not paths:
        raise LmprepError("name a run, a recipe, a corpus or shards")
    for each in paths if paths[1:] else ():
        if each.is_file() or kind_of(each) != "run":
            raise LmprepError(f"only runs are laid over each other, and {each} is none")
    path, out = paths[0], Path(out)
    kind = "recipe" if path.is_file() else kind_of(path)
    bodies: dict[str, Callable[[Path], list[markup.Html]]] = {
        "run": partial(run_body, shards=shards),
        "recipe": partial(plan_body, shards=shards),
        "corpus": partial(corpus_body, examples=Path(examples) if examples else None),
        "shards": shards_body,
        "search": search_body,
    }
    if kind not in bodies:
        raise LmprepError(f"{path} is a {kind} folder; name a run, a recipe, a corpus or shards")
    if examples and not (kind == "corpus" and CorpusManifest.read(path).curation):
        raise LmprepError(f"--examples is for a corpus from `lmprep curate`, and {path} is none")
    if out.is_dir() or (out.exists() and out.stat().st_size and not _is_report(out)):
        raise LmprepError(f"{out} exists and is not an lmprep report; name another file with -o")
    title = f"{kind.capitalize()}: {'/'.join(path.resolve().parts[-2:])}"
    if paths[1:]:
        write_atomic(out, markup.page(f"{len(paths)} runs", overlay_body(paths)))
    else:
        write_atomic(out, markup.page(title, bodies[kind](path)))
    return {"kind": kind, "report": str(out)}
