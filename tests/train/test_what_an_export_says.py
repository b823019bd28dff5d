"""An export holds all that a user of the model needs, and nothing private."""

import json
import shutil

import pytest
from markdown_it import MarkdownIt
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoTokenizer, GenerationConfig

import lmprep
from lmprep.curriculum.recipe.sharing import shared_settings
from lmprep.models.building import build_model
from lmprep.models.registry import FAMILIES, resolve_model
from lmprep.train.learner_setup import vocabulary_weights
from tests.models.helpers import least_table
from tests.shards.helpers import folder_bytes, make_shards
from tests.tokenize.helpers import made_up_text, write_byte_level
from tests.train.helpers import train, write_recipe

TEXTS = {"a": ["the other banana"] * 100}
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
OWN_MODEL = """
from torch import nn

def build(config, vocab_size, seq_len):
    size = config["size"]
    return nn.Sequential(nn.Embedding(vocab_size, size), nn.Linear(size, vocab_size))
"""


def trained(folder, shards=None, **tables):
    return train(write_recipe(folder, shards, train={"steps": 2}, **tables), folder / "run")


def test_a_brought_tokenizer_keeps_its_settings_and_a_bos_that_is_also_eos(tmp_path):
    config = {"bos_token": "</s>", "eos_token": "</s>", "pad_token": {"content": "<s>"}}
    config |= {"mask_token": "<absent>", "name_or_path": str(tmp_path), "padding_side": "left"}
    brought = write_byte_level(tmp_path / "brought", config=config)
    brought.with_name("chat_template.jinja").write_text(TEMPLATE)
    run = trained(tmp_path, make_shards(tmp_path / "s", TEXTS, tokenizer=brought, bos=True))
    shutil.rmtree(tmp_path / "s")
    lmprep.export_model(run.folder, out := tmp_path / "hf", format="hf")
    auto = AutoTokenizer.from_pretrained(out)
    assert auto([" the", " the the"], padding=True).input_ids == [[259, 260, 258], [260, 258, 258]]
    assert auto.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a</s>"
    assert len(auto("a" * 50, truncation=True).input_ids) == 16
    assert len(auto) == 261
    assert GenerationConfig.from_pretrained(out).pad_token_id == 259
    assert not [name for name, data in folder_bytes(out).items() if bytes(tmp_path) in data]
    lmprep.export_model(run.folder, tmp_path / "plain", format="safetensors")
    assert json.loads((tmp_path / "plain/config.json").read_text())["bos_id"] == 260


@pytest.mark.parametrize("format", ["hf", "safetensors"])
def test_no_file_holds_the_paths_of_a_tokenizer_or_of_pretrained_weights(tmp_path, format):
    (tmp_path / "text.txt").write_text(made_up_text(2000))
    SentencePieceTrainer.train(
        input=tmp_path / "text.txt", model_prefix=tmp_path / "pieces", vocab_size=60, minloglevel=2
    )
    shards = make_shards(tmp_path / "s", TEXTS, tokenizer=tmp_path / "pieces.model")
    first = trained(tmp_path / "first", shards, model={"family": "mamba", "width": 16})
    lmprep.export_model(first.folder, tmp_path / "start", format="hf")
    model = {"family": "mamba", "pretrained": str(tmp_path / "start")}
    run = trained(tmp_path, shards, model=model)
    lmprep.export_model(run.folder, out := tmp_path / "out", format=format)
    assert not [name for name, data in folder_bytes(out).items() if bytes(tmp_path) in data]
    assert "started from earlier weights" in (out / "README.md").read_text()
    ids = SentencePieceProcessor(model_file=str(out / "tokenizer.model")).encode("the other")
    assert ids == lmprep.load_model(out)[1].encode("the other")
    assert ids == run.curriculum.tokenizer().encode("the other")


def test_only_the_numbers_of_a_users_model_are_shared_and_its_weights_are_counted(tmp_path):
    (tmp_path / "secretive.py").write_text(OWN_MODEL)
    keys = {"size": 8, "key": "hunter2", "name": "hunter2", "nested": {"hunter2": 1}}
    recipe = write_recipe(tmp_path, model={"family": "secretive:build", **keys})
    result = lmprep.train_model(recipe, tmp_path / "run")
    assert (result["parameters"], result["non_embedding_parameters"]) == (257 * 17, 257)
    lmprep.export_model(tmp_path / "run", out := tmp_path / "out", format="safetensors")
    assert not [name for name, data in folder_bytes(out).items() if b"hunter2" in data]
    shared = {"family": "secretive:build", "preset": "", "size": 8, "withheld_keys": 3}
    assert json.loads((out / "config.json").read_text())["model"] == shared


def test_the_shared_recipe_lacks_only_the_shards(tmp_path):
    recipe = trained(tmp_path, phase=[{"name": "all", "weights": {"code": 1}}]).curriculum.recipe
    whole = recipe.model_dump(mode="json")
    del whole["data"]["shards"]
    assert shared_settings(recipe) == whole


def test_the_card_has_the_ledger_the_scores_and_the_settings(tmp_path):
    run = trained(tmp_path)
    lmprep.export_model(run.folder, tmp_path / "hf", format="hf")
    page = MarkdownIt().enable("table").render((tmp_path / "hf/README.md").read_text())
    for source, seen in lmprep.ledger(run.folder)["sources"].items():
        bits = run.evaluations()[2][source]["bits_per_byte"]
        for value in (seen["sampled_tokens"], f"{bits:.4f}"):
            assert f'>{source}</td>\n<td style="text-align:right">{value}</td>' in page
    assert f">{run.curriculum.recipe.optimizer.lr}</td>" in page
    assert run.data_digest in page


@pytest.mark.parametrize("family", FAMILIES)
def test_the_formulas_for_embedding_and_head_count_the_real_weights(family):
    settings = resolve_model(least_table(family))
    model = build_model(settings, vocab_size=257, seq_len=16, eod_id=256)
    assert settings.vocabulary_weights(257) == vocabulary_weights(model)
