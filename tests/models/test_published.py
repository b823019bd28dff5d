"""`family = "hf"` against transformers itself, on tiny random models of each architecture."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.planning.prepare import prepare
from lmprep.errors import LmprepError
from lmprep.models.base import IGNORE
from lmprep.models.building import build_model
from lmprep.models.registry import resolve_model
from lmprep.train.evaluation.texts import held_out_text
from tests.models.helpers import HF_SIZES, close, random_ids, texts
from tests.shards.helpers import folder_bytes, make_shards, write_jsonl
from tests.train.helpers import (
    assert_identical,
    losses,
    run_python,
    tensors,
    train,
    train_on_ranks,
    write_recipe,
)

MERGES = [("t", "h"), ("th", "e"), ("x", "y"), ("y", "z")]  # no text has the last two
IDS, ROWS = 257 + len(MERGES), 272
GROUPED = {"num_key_value_heads": 1}
SUPPORTED = {
    "llama": GROUPED | {"tie_word_embeddings": True, "attention_dropout": 0.1},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 4},
    "gpt_neox": {},
}
OTHERS = {"gemma2": GROUPED | {"head_dim": 8, "final_logit_softcapping": 2.0}}
each_supported = pytest.mark.parametrize("kind", SUPPORTED)
each_kind = pytest.mark.parametrize("kind", [*SUPPORTED, *OTHERS])


def save_tokenizer(folder, merges=MERGES, *, bos=False):
    pieces = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing("<end> $A", None, [("<end>", 0)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>", "bos_token": "<end>"}')
    return folder


def publish(folder, kind, **keys):
    """In bfloat16 and with spare ids, as published models are."""
    torch.manual_seed(0)
    keys = {"vocab_size": ROWS, "initializer_range": 0.3, "max_position_embeddings": 64} | keys
    config = AutoConfig.for_model(kind, **HF_SIZES | (SUPPORTED | OTHERS).get(kind, {}) | keys)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return save_tokenizer(folder)


def theirs(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_config(folder, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))


def text_shards(folder, tokenizer):
    return make_shards(folder, {"a": texts(200, 0)}, {"a": texts(20, 1)}, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    return text_shards(root / "shards", save_tokenizer(root / "tokenizer"))


def recipe_for(folder, shards, model=None, **tables):
    model = {"family": "hf", "pretrained": "model"} | (model or {})
    return write_recipe(folder, shards, model=model, **{"train": {"steps": 4}} | tables)


@pytest.fixture(scope="module")
def runs(shards):
    """A folder for each architecture, with `model`, `recipe.toml` and a finished `run`."""
    for kind in SUPPORTED | OTHERS:
        publish(shards.parent / kind / "model", kind)
        train(recipe_for(shards.parent / kind, shards), shards.parent / kind / "run")
    return shards.parent


@each_kind
def test_the_loss_before_step_1_is_transformers_own_and_the_defaults_lower_it(runs, kind):
    run = StoredRun(runs / kind / "run")
    rows = held_out_text(run.curriculum, "a", 4)
    inputs, targets = torch.from_numpy(rows.inputs), torch.from_numpy(rows.targets)
    own = theirs(runs / kind / "model")(inputs, labels=inputs, shift_labels=targets).loss
    before, after = (scores["a"]["loss"] for scores in run.evaluations().values())
    assert before == pytest.approx(own.item(), abs=1e-5)
    assert after < before


@each_kind
def test_a_resume_is_exact_and_does_not_need_the_published_model(runs, shards, tmp_path, kind):
    shutil.copytree(runs / kind / "model", tmp_path / "model")
    train(recipe := recipe_for(tmp_path, shards), tmp_path / "run", stop_after=2)
    shutil.rmtree(tmp_path / "model")
    assert_identical(train(recipe, tmp_path / "run"), StoredRun(runs / kind / "run"))
    assert lmprep.plan(tmp_path / "run/recipe.toml") == lmprep.plan(runs / kind / "recipe.toml")


@each_kind
def test_a_run_alone_samples_and_exports_in_its_own_architecture(runs, tmp_path, kind):
    run = shutil.copytree(runs / kind / "run", tmp_path / "elsewhere/run")
    for format in ("hf", "safetensors"):
        lmprep.export_model(run, tmp_path / format, format=format)
        assert not any(bytes(runs) in data for data in folder_bytes(tmp_path / format).values())
    exported, ids = theirs(tmp_path / "hf"), random_ids(2, 9)
    assert exported.config.model_type == kind
    for folder in (run, tmp_path / "hf", tmp_path / "safetensors"):
        close(lmprep.load_model(folder)[0].logits(ids), exported(ids).logits, 1e-6)
    published, trained = (
        load_file(folder / "model.safetensors")
        for folder in (runs / kind / "model", tmp_path / "hf")
    )
    assert published.keys() == trained.keys()
    assert not any(torch.equal(published[n].float(), trained[n]) for n in trained if "weight" in n)
    prompt = AutoTokenizer.from_pretrained(tmp_path / "hf")("the", return_tensors="pt")
    spare = list(range(IDS, ROWS))
    written = exported.generate(**prompt, max_new_tokens=20, suppress_tokens=spare)[0, 1:].tolist()
    sampled = lmprep.sample(run, prompt="the", temperature=0, max_tokens=20)["ids"]
    assert sampled == [id_ for id_ in written if id_]


@pytest.mark.parametrize("format", ["hf", "safetensors"])
def test_an_export_can_be_trained_on_with_a_larger_embedding(runs, shards, tmp_path, format):
    lmprep.export_model(runs / "gpt_neox/run", tmp_path / "model", format=format)
    run = train(recipe_for(tmp_path, shards, {"vocab_size": 288}), tmp_path / "run", stop_after=0)
    for name, weight in tensors(StoredRun(runs / "gpt_neox/run")).items():
        assert torch.equal(tensors(run)[name][: len(weight)], weight)
    lmprep.export_model(run.folder, tmp_path / "out", format="hf")
    assert theirs(tmp_path / "out")(random_ids(1, 2)).logits.shape[-1] == 288


@each_kind
@settings(max_examples=3)
@given(cuts=st.sets(st.integers(1, 19), min_size=1))
def test_a_packed_document_is_scored_as_transformers_scores_it_alone(runs, kind, cuts):
    model, ids = lmprep.load_model(runs / kind / "run")[0], random_ids(1, 21)
    inputs, targets, spans = ids[:, :-1], ids[:, 1:], torch.arange(20).tensor_split(sorted(cuts))
    positions = torch.cat([span - span[0] for span in spans])[None]
    alone = torch.cat([model.net(inputs[:, span]).logits for span in spans], dim=1)
    packed = model(inputs, targets, position_ids=positions, per_token=True).token_losses
    close(packed, F.cross_entropy(alone.mT, targets, reduction="none"), 1e-4)
    assert model(inputs, torch.full_like(targets, IGNORE)).loss_sum == 0


@pytest.mark.slow
def test_two_ranks_equal_one(runs, shards):
    cases = [(k, mode) for k in ("llama", "qwen3", "gpt_neox") for mode in ("ddp", "fsdp")]
    jobs, fast = [], {"optimizer": {"name": "muon", "lr": 0.01}}
    for kind, mode in cases:
        publish(runs / mode / kind / "model", kind, attention_dropout=0.0)
        steps = {"steps": 4, "parallel": mode, "activation_checkpointing": kind == "qwen3"}
        recipe = recipe_for(runs / mode / kind, shards, train=steps, **fast)
        jobs += [{"recipe": recipe, "out": recipe.parent / "two", "stop_after": n} for n in (2, 4)]
    train_on_ranks(2, jobs)
    for job in jobs[::2]:
        one, two = train(job["recipe"], job["out"].with_name("one")), StoredRun(job["out"])
        assert losses(two) == pytest.approx(losses(one), abs=1e-4)
        torch.testing.assert_close(tensors(two), tensors(one), atol=1e-3, rtol=0)


@settings(max_examples=20)
@given(
    st.sampled_from(list(SUPPORTED)),
    st.fixed_dictionaries(
        {"num_key_value_heads": st.sampled_from([1, 2])},
        optional=dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias"), st.booleans())
        | {"head_dim": st.just(8)},
    ),
)
def test_the_formula_counts_transformers_weights(kind, keys):
    config = {"model_type": kind, **HF_SIZES, **keys}
    model = resolve_model({"family": "hf", "config": json.dumps(config)})
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    assert model.parameter_count(257) == network.num_parameters()


def test_plan_needs_only_the_configuration_and_runs_without_torch(runs, shards, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(runs / "llama/model/config.json", tmp_path / "model")
    script = "import lmprep, sys; print(lmprep.plan(sys.argv[1])['parameters'], *sys.modules)"
    count, *modules = run_python(
        "-c", script, recipe := recipe_for(tmp_path, shards)
    ).stdout.split()
    assert int(count) == theirs(runs / "llama/model").num_parameters()
    assert not {"torch", "transformers"} & set(modules)
    with pytest.raises(LmprepError, match="cannot read the weights"):
        train(recipe, tmp_path / "run")


def test_from_scratch_takes_only_the_shape(runs, tmp_path):
    model = {"pretrained": str(runs / "llama/model"), "from_scratch": True}
    edit_config(shutil.copytree(model["pretrained"], tmp_path / "model"), vocab_size=50_000)
    (tmp_path / "model/model.safetensors").unlink()
    run = train(recipe_for(tmp_path, None, {"from_scratch": True}), tmp_path / "run")  # on bytes
    assert tensors(run)["net.model.embed_tokens.weight"].shape == (257, 16)
    assert run.curriculum.recipe.optimizer.lr > 1e-3
    settings = resolve_model({"family": "hf"} | model)
    built = build_model(settings, vocab_size=IDS, seq_len=8, eod_id=0)
    assert built.net.config.vocab_size == ROWS


def test_shards_of_another_tokenizer_are_refused(runs, tmp_path):
    model = {"pretrained": str(runs / "llama/model")}
    other_merges = save_tokenizer(tmp_path / "tokenizer", [*MERGES[:2], MERGES[3], MERGES[2]])
    for name, tokenizer in ("merges", other_merges), ("bytes", "bytes"):
        recipe = recipe_for(tmp_path, text_shards(tmp_path / name, tokenizer), model)
        with pytest.raises(LmprepError, match="gives other ids than the shards have"):
            lmprep.plan(recipe)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "runs no remote code"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"vocab_size": 200}, "it has 200 token ids"),
        ({"max_position_embeddings": 8}, "data.seq_len: .* only 8 positions"),
        ({"num_hidden_layers": 3}, "(?s)lacks these weights.*layers.2"),
        ({"intermediate_size": 32}, "(?s)other shapes.*mlp"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings to false"),
    ],
)
def test_a_model_that_cannot_train_is_refused(runs, shards, tmp_path, keys, message):
    edit_config(shutil.copytree(runs / "gpt_neox/model", tmp_path / "model"), **keys)
    (tmp_path / "model/own.py").write_text("raise SystemExit('remote code has run')")
    with pytest.raises(LmprepError, match=message):
        train(recipe_for(tmp_path, shards), tmp_path / "run")
    assert not (tmp_path / "run/checkpoints").exists()


def test_mistakes_in_the_table_are_named(runs):
    with pytest.raises(LmprepError, match=r"model\.pretrained: the hf family needs"):
        resolve_model({"family": "hf"})
    with pytest.raises(LmprepError, match=r"model\.config: it is not the configuration of"):
        prepare(runs / "llama/run/recipe.toml", {"model.pretrained": runs / "qwen3/model"})


def test_weights_without_a_place_are_pointed_out(runs, shards, tmp_path, capsys):
    file = shutil.copytree(runs / "llama/model", tmp_path / "model") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(weights | {"gate": torch.ones(1)}, file, {"format": "pt"})
    train(recipe_for(tmp_path, shards), tmp_path / "run", stop_after=0)
    assert "no place for these weights" in capsys.readouterr().err


def test_the_probe_refuses_documents_that_mix_and_another_loss(runs, shards, tmp_path, monkeypatch):
    publish(tmp_path / "model", "mamba")
    with pytest.raises(LmprepError, match="'mamba' fails the probe, as it reads a document"):
        train(recipe_for(tmp_path, shards), tmp_path / "run")
    own_loss = property(lambda self: lambda logits, *args, **options: logits.mean())
    monkeypatch.setattr(transformers.Gemma2ForCausalLM, "loss_function", own_loss)
    with pytest.raises(LmprepError, match="'gemma2' fails the probe, as its own loss"):
        train(runs / "gemma2/recipe.toml", tmp_path / "run")


def test_a_run_says_when_it_has_made_the_model_worse(runs, tmp_path, capsys):
    recipe = runs / "llama/recipe.toml"
    assert not lmprep.train_model(recipe, runs / "llama/run")["got_worse"]
    assert "worse" not in capsys.readouterr().err
    assert lmprep.train_model(recipe, tmp_path, overrides=["optimizer.lr=3"])["got_worse"]
    said = capsys.readouterr().err
    assert said.index("step 0  held-out loss") < said.index("training has made the model worse")


def test_run_does_it_all_and_resumes_without_the_model(shards, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(publish(tmp_path / "model", "llama"), bos=True)
    assert "shard with --bos" in prepare(recipe_for(tmp_path, shards)).warnings[0]
    write_jsonl(tmp_path / "a.jsonl", texts(100, 0))
    words = "run", "a.jsonl", "-o", "out", "--workers", 1, "--max-tokens", 160, "--json"
    assert "no config.json" in command(*words, "--pretrained", ".", fails=True).stderr
    assert not (tmp_path / "out").exists()
    result = json.loads(command(*words, "--pretrained", "model").stdout)
    assert result["parameters"] == theirs("model").num_parameters()
    assert StoredRun("out/run").curriculum.begins_with_bos
    (tmp_path / "model").rename("other")
    assert json.loads(command(*words, "--pretrained", "model").stdout) == result
    assert "was not made with" in command(*words, "--pretrained", "other", fails=True).stderr


def test_run_passes_a_split_rule_on(tmp_path, command):
    Tokenizer.from_file(str(save_tokenizer(tmp_path) / "tokenizer.json")).model.save(str(tmp_path))
    text = write_jsonl(tmp_path / "a.jsonl", texts(100, 0))
    words = "run", text, "-o", tmp_path / "out", "--workers", 1, "--max-tokens", 64
    assert "you bring" in command(*words, "--split-rule", "cl100k", fails=True).stderr
    words += "--tokenizer", tmp_path / "vocab.json", "--split-rule"
    for _ in range(2):
        command(*words, "cl100k")
    assert "another --tokenizer" in command(*words, "gpt2", fails=True).stderr
