"""The `README.md` of an exported model: what it is, what it saw, and how it scores."""

import json
from typing import Any

from lmprep.curriculum.accounting.ledger import ledger_at
from lmprep.curriculum.accounting.ledger_tables import phases_table, size_text, sources_table
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.accounting.scores import HeldOutScores, headline, overall_score, scores_table
from lmprep.curriculum.accounting.task_scores import tasks_table
from lmprep.curriculum.recipe.sharing import shared_settings
from lmprep.errors import LmprepError
from lmprep.models.registry import FAMILIES
from lmprep.storage.files import hash_json
from lmprep.tables import Table, markdown
from lmprep.train.result import size_of

CARD_NAME = "README.md"

_HEADERS = {
    "hf": "library_name: transformers\npipeline_tag: text-generation\ntags: [lmprep]",
    "safetensors": "pipeline_tag: text-generation\ntags: [lmprep]",
}
_USES = {
    "hf": """from transformers import pipeline

print(pipeline("text-generation", "FOLDER_OR_REPOSITORY")("The", max_new_tokens=40))""",
    "safetensors": """import lmprep

model, tokenizer = lmprep.load_model("FOLDER")""",
}

_OWN_MODEL_USE = """from safetensors.torch import load_model

load_model(your_module, "model.safetensors")"""


def _use(run: StoredRun, format: str) -> str:
    return _USES[format] if run.curriculum.recipe.model.family in FAMILIES else _OWN_MODEL_USE


def _signature(body: str) -> str:
    return f"<!-- Written by lmprep, which never replaces an edited card. {hash_json(body)} -->\n"


def is_unedited_card(content: bytes) -> bool:
    *body, last = content.decode(errors="replace").splitlines(keepends=True) or [""]
    return last == _signature("".join(body))


def _about(run: StoredRun) -> str:
    curriculum, recipe = run.curriculum, run.curriculum.recipe
    lines = [
        f"A `{recipe.model.family}` language model with a context of {recipe.data.seq_len:,} "
        f"tokens, after step {run.step:,} of {curriculum.plan.steps:,}: {size_text(size_of(run))}.",
        f"The data digest is `{run.data_digest}`; `lmprep audit` checks it against the shards.",
    ]
    if curriculum.began_trained:
        lines.append("It started from earlier weights, whose data the tables below do not show.")
    if (info := curriculum.tokenizer_info) is None:
        lines.append("It was trained on imported ids, so no tokenizer comes with it.")
    elif curriculum.begins_with_bos:
        lines.append(f"A text must begin with the id {info.bos_id}, and ends with {info.eod_id}.")
    else:
        lines.append(f"A text needs no BOS, and ends with the id {info.eod_id}.")
    return "\n".join(lines)


def _data(run: StoredRun) -> str:
    try:
        ledger = ledger_at(run.curriculum, run.step, run.skipped)
    except LmprepError:  # a packing that pads needs the shards; the error would name their path
        return f"{run.progress.tokens:,} tokens. `lmprep ledger` gives each source's share.\n"
    phases = [phases_table(ledger)] if len(ledger["phases"]) > 1 else []
    return "\n".join(map(markdown, [sources_table(ledger), *phases]))


def _scores(scores: HeldOutScores | None) -> str:
    if not scores:
        return "These weights were not evaluated in training.\n"
    overall = overall_score(scores)
    lead = f"{headline(overall)}.\n\n" if overall else ""
    return lead + markdown(scores_table(scores, "Held-out text"))


def _tasks(run: StoredRun) -> str:
    tasks = {} if run.log_faults() else run.task_results().get(run.step)
    return f"\n{markdown(tasks_table(tasks, 'Tasks'))}" if tasks else ""


def _settings(run: StoredRun) -> str:
    def rows(key: str, value: Any) -> list[list[str]]:
        if not isinstance(value, dict):
            return [] if value is None else [[key, json.dumps(value, ensure_ascii=False)]]
        return [row for name, item in value.items() for row in rows(f"{key}.{name}", item)]

    settings = shared_settings(run.curriculum.recipe)
    tables = ("seed", "data", "model", "train", "optimizer", "schedule", "guard")
    shown = [row for name in tables for row in rows(name, settings[name])]
    title = "The latest settings" if run.curriculum.plan.amendments else "The recipe"
    return markdown(Table(["key", "value"], shown, f"{title}, without paths and other free text"))


def model_card(run: StoredRun, format: str, scores: HeldOutScores | None) -> str:
    body = (
        f"---\n{_HEADERS[format]}\n---\n\n# A model trained with lmprep\n\n"
        f"{_about(run)}\n\n```python\n{_use(run, format)}\n```\n\n"
        f"## Scores\n\n{_scores(scores)}{_tasks(run)}\n## Data\n\n{_data(run)}\n"
        f"## Settings\n\n{_settings(run)}\n"
    )
    return body + _signature(body)
