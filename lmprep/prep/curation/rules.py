"""From the flags of `curate`, and its file of rules, to the settings that a corpus stores."""

import dataclasses
import math
import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from pydantic import ConfigDict, StrictBool, StrictFloat, StrictInt, ValidationError

from lmprep.errors import LmprepError, listed, suggest
from lmprep.prep.corpus import FAULTS, CorpusManifest, CurateSettings, StoredRule
from lmprep.prep.curation.columns import column_names
from lmprep.prep.curation.edits import EDITS
from lmprep.prep.curation.expressions import Expression
from lmprep.prep.curation.filters import FILTERS, IMPLIED_EDITS
from lmprep.prep.curation.scorers import Scorer
from lmprep.prep.inputs.options import all_of, check_column_name
from lmprep.storage.records import Record

_OWN_REASONS = ("where", "null", "empty", "too_short", "excluded", "duplicate", "near_duplicate")
_SPLIT_REASONS = ("held_out", "in_training")
_FORM = "It may hold [filter.NAME], [edit.NAME], and [[rule]] with name, keep and sources"


class _EditTable(Record):
    sources: list[str] | None = None


class _FilterTable(_EditTable):
    """Its other keys name rules, and give each another limit, or false to leave it out."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, StrictBool | StrictInt | StrictFloat]


class _RulesFile(Record):
    filter: dict[str, _FilterTable] = {}
    edit: dict[str, _EditTable] = {}
    rule: list[StoredRule] = []


def _read_rules(path: Path | None) -> _RulesFile:
    if path is None:
        return _RulesFile()
    try:
        return _RulesFile.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        faults = {".".join(map(str, e["loc"][:3])): e["msg"] for e in error.errors()}
        found = listed([f"{key}: {message}" for key, message in faults.items()])
        raise LmprepError(f"--rules {path} is not valid. {_FORM}:{found}") from None
    except (OSError, ValueError) as error:
        raise LmprepError(f"cannot read --rules {path} as TOML: {error}") from None


def _check_known(kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise LmprepError(f"there is no {kind} {name!r}; {suggest(name, known)}")


def _filter_rules(name: str, table: _FilterTable) -> Iterator[StoredRule]:
    limits = table.model_extra or {}
    _check_known(f"{name} rule", limits, [rule.name for rule in FILTERS[name]])
    for rule in FILTERS[name]:
        if (limit := limits.get(rule.name, True)) is False:
            continue
        if not math.isfinite(limit):
            raise LmprepError(f"the limit of {name}.{rule.name} is {limit}; false leaves it out")
        tuned = rule if limit is True else dataclasses.replace(rule, limit=limit)
        yield StoredRule(name=f"{name}.{rule.name}", keep=tuned.sql, sources=table.sources)


def _rules(
    where: Sequence[str], filters: dict[str, _FilterTable], own: list[StoredRule]
) -> list[StoredRule]:
    """--where, the filters, then the file's rules. One named like a filter's takes its place."""
    rules = [StoredRule(name="where", keep=sql) for sql in filter(None, [all_of(where)])]
    rules += [rule for name, table in filters.items() for rule in _filter_rules(name, table)]
    by_name, names = {rule.name: rule for rule in rules}, [rule.name for rule in own]
    for rule in own:
        taken = rule.name in (*_OWN_REASONS, *_SPLIT_REASONS, *FAULTS)
        if taken or not rule.name.strip() or names.count(rule.name) > 1:
            raise LmprepError(f"--rules: the name {rule.name!r} is taken or empty; choose another")
        family = filters.get(rule.name.partition(".")[0]) if "." in rule.name else None
        inherits = family is not None and rule.sources is None
        by_name[rule.name] = rule.changed(sources=family.sources) if family and inherits else rule
    return list(by_name.values())


def _edits(
    flags: Sequence[str], tables: dict[str, _EditTable], filters: dict[str, _FilterTable]
) -> dict[str, list[str] | None]:
    """In the order of `EDITS`, so that the order of flags changes nothing."""
    _check_known("edit", [*flags, *tables], EDITS)
    edits = dict.fromkeys(flags) | {name: table.sources for name, table in tables.items()}
    for name, table in filters.items():
        if edit := IMPLIED_EDITS.get(name):
            asked = edits.get(edit, [])
            everywhere = asked is None or table.sources is None
            edits[edit] = None if everywhere else sorted({*(asked or ()), *(table.sources or ())})
    return {name: edits[name] for name in EDITS if name in edits}


def _buckets(flags: Sequence[str], sources: Collection[str]) -> list[tuple[str, str]]:
    buckets: dict[str, str] = {}
    taken = set(sources)
    for flag in flags:
        if not (found := re.fullmatch(r"\s*([\w-]+)\s*=(.+)", flag, re.DOTALL)):
            raise LmprepError(f"--bucket takes NAME=SQL, such as top='score >= 4', not {flag!r}")
        for made in (bucket_source(source, found[1]) for source in sources):
            if made in taken:
                raise LmprepError(
                    f"--bucket {found[1]} would make a second source {made!r}; choose another name"
                )
            taken.add(made)
        buckets[found[1]] = found[2].strip()
    return list(buckets.items())


def bucket_source(source: str, bucket: str) -> str:
    return f"{source}-{bucket}"


def _scores(scorers: Sequence[Scorer], corpus: CorpusManifest) -> dict[str, str]:
    taken = {name for source in corpus.sources.values() for name in source.columns}
    for scorer in scorers:
        check_column_name("--score", scorer.name, f"my_{scorer.name}={scorer.spec}")
        if scorer.name in taken:
            raise LmprepError(f"--score: there is a column {scorer.name!r}; choose another name")
        taken.add(scorer.name)
        scorer.check()
    return {scorer.name: scorer.fingerprint() for scorer in scorers}


def rule_condition(rule: StoredRule) -> Expression:
    place = "--where" if rule.name == "where" else f"the rule {rule.name}"
    return Expression.parse(rule.keep, place)


def bucket_condition(name: str, sql: str) -> Expression:
    return Expression.parse(sql, f"--bucket {name}")


def curate_settings(
    corpus: CorpusManifest,
    *,
    where: Sequence[str],
    filters: Sequence[str],
    edits: Sequence[str],
    scorers: Sequence[Scorer],
    buckets: Sequence[str],
    rules: Path | None,
) -> CurateSettings:
    """Every name and expression is checked against `corpus`."""
    file = _read_rules(rules)
    tables = dict.fromkeys(filters, _FilterTable()) | file.filter
    _check_known("filter", tables, FILTERS)
    for each in (*tables.values(), *file.edit.values(), *file.rule):
        _check_known("source", getattr(each, "sources", None) or (), corpus.sources)
    settings = CurateSettings(
        edits=_edits(edits, file.edit, tables),
        scores=_scores(scorers, corpus),
        rules=_rules(where, tables, file.rule),
        buckets=_buckets(buckets, corpus.sources),
    )
    known = column_names(corpus.sources.values()) | settings.scores.keys()
    conditions = [bucket_condition(*bucket) for bucket in settings.buckets]
    for condition in [*map(rule_condition, settings.rules), *conditions]:
        condition.check_names(known)
    return settings
