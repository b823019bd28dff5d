"""Writes a trained model for other tools: plain safetensors, or a folder for transformers."""

import json
from pathlib import Path
from typing import Any, TypedDict

from safetensors import SafetensorError
from torch import Tensor

from lmprep.curriculum.accounting.run_folder import MODEL_NAME, ShardPaths, StoredRun
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.recipe.sharing import shared_settings
from lmprep.errors import LmprepError
from lmprep.models.building import Converter, hugging_face_converter
from lmprep.models.pretrained import CONFIG_NAME
from lmprep.models.registry import FAMILIES, settings_class
from lmprep.models.settings import ModelSettings
from lmprep.progress import note, warn
from lmprep.storage import hub
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import FileRecord
from lmprep.storage.output_folder import open_output
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.chat.encoder import ChatEncoder
from lmprep.tokenize.info import MODEL_NAME as PIECES_NAME
from lmprep.tokenize.to_huggingface import save_for_transformers
from lmprep.tokenize.to_sentencepiece import sentencepiece_file, without_paths
from lmprep.train.checkpoints import read_tensors, stored_model, write_tensors
from lmprep.train.evaluation.texts import opening_id
from lmprep.train.export.manifest import ExportManifest
from lmprep.train.export.model_card import CARD_NAME, is_unedited_card, model_card


class ExportedModel(TypedDict):
    format: str
    step: int
    files: list[str]
    url: str | None  # None without `push`


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _write_model(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    _write_json(folder / CONFIG_NAME, config)
    try:
        write_tensors(folder / MODEL_NAME, weights, metadata={"format": "pt"})
    except SafetensorError as error:
        raise LmprepError(f"cannot write {MODEL_NAME} ({error}); check the disk's space") from error


def _write_safetensors(checkpoint: Path, curriculum: Curriculum, folder: Path) -> None:
    settings = curriculum.recipe.model
    config = {
        "model": shared_settings(settings),
        "vocab_size": curriculum.vocab_size,
        "seq_len": curriculum.recipe.data.seq_len,
        "eod_id": curriculum.eod_id,
        "bos_id": opening_id(curriculum) if curriculum.begins_with_bos else None,
    }
    wrapper = settings.WRAPPER_PREFIX
    stored = read_tensors(checkpoint / MODEL_NAME)
    _write_model(folder, config, {name.removeprefix(wrapper): tensor for name, tensor in stored})
    if curriculum.eod_id is not None:
        for name, content in curriculum.tokenizer().files.items():
            (folder / name).write_bytes(without_paths(content) if name == PIECES_NAME else content)


def _converter(settings: ModelSettings) -> Converter:
    if convert := hugging_face_converter(type(settings)):
        return convert
    others = [family for family in FAMILIES if hugging_face_converter(settings_class(family))]
    raise LmprepError(
        f"transformers has no counterpart of a {settings.family} model, only of "
        f"{', '.join(others)}; use --format safetensors"
    )


def _stop_ids(tokenizer: Tokenizer) -> int | list[int]:
    """Generation stops at the separator, and at the token that ends a turn of a conversation."""
    eod_id = tokenizer.info.eod_id
    try:
        end_id = ChatEncoder(tokenizer).end_of_turn_id() if tokenizer.info.chat_template else None
    except LmprepError:  # a brought template that no conversation of the run was rendered with
        end_id = None
    return eod_id if end_id is None or end_id == eod_id else [eod_id, end_id]


def _write_hf(checkpoint: Path, curriculum: Curriculum, folder: Path) -> None:
    settings, seq_len = curriculum.recipe.model, curriculum.recipe.data.seq_len
    model = stored_model(checkpoint, curriculum)
    config, weights = _converter(settings)(settings, model.state_dict(), seq_len)
    ids: dict[str, int | None] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if curriculum.eod_id is not None:
        tokenizer, bos = curriculum.tokenizer(), curriculum.begins_with_bos
        context = config.get("max_position_embeddings", seq_len)
        pad_id = save_for_transformers(tokenizer, folder, bos=bos, seq_len=context)
        ids = dict(zip(ids, (opening_id(curriculum), curriculum.eod_id, pad_id), strict=True))
        if pieces := sentencepiece_file(tokenizer):
            (folder / PIECES_NAME).write_bytes(pieces)
    stops = {} if curriculum.eod_id is None else {"eos_token_id": _stop_ids(curriculum.tokenizer())}
    _write_json(folder / "generation_config.json", ids | stops)
    # In a model's config, a `pad_token_id` freezes that row of the embedding, so none is added.
    ids["pad_token_id"] = config.get("pad_token_id")
    _write_model(folder, config | ids | {"dtype": "float32"}, weights)


WRITERS = {"safetensors": _write_safetensors, "hf": _write_hf}


def _metrics(run: StoredRun) -> dict[str, Any]:
    """What the run logged at this step, if the checkpoint still lies in it and the log is whole."""
    progress, lines = run.progress, [] if run.log_faults() else run.metrics()
    logged = [record for record in lines if record["step"] == progress.step]
    results = {key: logged[0].get(key) if logged else None for key in ("loss", "eval")}
    return {"step": progress.step, "tokens": progress.tokens, **results}


def _describe(run: StoredRun, format: str, draft: Path, out: Path) -> None:
    _write_json(draft / "metrics.json", metrics := _metrics(run))
    if (card := out / CARD_NAME).exists() and not is_unedited_card(card.read_bytes()):
        note(f"{card} is yours, so it is kept and no model card is written")
    else:
        (draft / CARD_NAME).write_bytes(model_card(run, format, metrics["eval"]).encode())


def export_model(
    run: StrPath,
    out: StrPath,
    *,
    format: str,
    push: str | None = None,
    replace: bool = False,
    shards: ShardPaths = (),
) -> ExportedModel:
    """Write a run's latest weights, or a checkpoint's, with their config and tokenizer.

    `format` is "safetensors", for any family, or "hf", which stock transformers loads, for `gpt`,
    `mamba` and `hf`. `push` names a Hugging Face Hub repository to upload to, once `out` is
    complete. `replace` allows an earlier export in `out` to be overwritten by another.
    """
    if format not in WRITERS:
        raise LmprepError(f"a model is exported as {' or '.join(WRITERS)}, not as {format!r}")
    if push is not None:
        hub.check_repo(push)
    stored, out = StoredRun(run, shards), Path(out)
    checkpoint, curriculum, progress = stored.require("weights"), stored.curriculum, stored.progress
    if format == "hf":
        _converter(curriculum.recipe.model)  # refuses before anything is written
    if curriculum.eod_id is None:
        warn("the run's shards were imported without a tokenizer, so the export has none")
    with open_output(out, "export-model", ExportManifest) as output, output.draft() as draft:
        WRITERS[format](checkpoint, curriculum, draft)
        _describe(stored, format, draft, out)
        names = sorted(path.name for path in draft.iterdir())
        manifest = ExportManifest(
            format=format,
            step=progress.step,
            data_digest=progress.data_digest,
            files=[FileRecord.of(draft, name) for name in names],
        )
        if not replace:
            output.refuse_to_replace([n for n in output.outdated_by(manifest) if n != CARD_NAME])
        output.move_in(draft, manifest, keep_edited=True)
    message = f"Weights after step {progress.step:,}"
    url = hub.push_files(out, names, push, message, {CARD_NAME: is_unedited_card}) if push else None
    return {"format": format, "step": progress.step, "files": names, "url": url}
