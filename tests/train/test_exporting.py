import json

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmprep.errors import LmprepError
from lmprep.models.building import build_model
from lmprep.models.registry import FAMILIES, resolve_model
from lmprep.prep.ingest import ingest
from lmprep.shards.write.shard import shard
from lmprep.tokenize.training import train_tokenizer
from lmprep.train.checkpoints import load_model
from lmprep.train.evaluation.sampling import sample
from lmprep.train.export.exporting import ExportManifest, export_model
from tests.models.helpers import least_table
from tests.shards.helpers import folder_bytes
from tests.train.helpers import ROOT, SMALL_GPT, tensors, tiny_shards, train, write_recipe

CPU = torch.device("cpu")
TEXTS = [
    "Raise an error.",
    " two  spaces,\n\ta tab",
    "    def f(x):\r\n",
    "猫坐在垫子上 🙂 café",
    "a\n",
]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return tiny_shards(tmp_path_factory.mktemp("exporting") / "shards")


@pytest.fixture(scope="module")
def run(shards):
    return train(write_recipe(shards.parent, shards), shards.parent / "run")


def text_shards(folder, kind, bos):
    """Of this package's own source, with a tokenizer of the given kind."""
    text = "".join(path.read_text() for path in sorted(ROOT.glob("lmprep/*.py")))
    (folder / "code.txt").write_text(text)
    ingest([folder / "code.txt"], folder / "corpus")
    tokenizer = "bytes" if kind == "bytes" else folder / f"tokenizer.{kind}"
    if kind == "json":
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator([text], 400, show_progress=False, special_tokens=["<|end|>"])
        trained.save(str(tokenizer))
    elif kind != "bytes":
        train_tokenizer(folder / "corpus", tokenizer, vocab_size=500, model_type=kind)
    shard(folder / "corpus", folder / "shards", tokenizer=tokenizer, bos=bos, workers=1)
    return folder / "shards"


@pytest.mark.parametrize(
    ("kind", "bos", "model"),
    [
        ("bpe", False, SMALL_GPT),
        ("bpe", True, SMALL_GPT | {"heads": 4, "kv_heads": 2, "rope_base": 300}),
        ("unigram", False, SMALL_GPT | {"restart_at_documents": True}),
        ("json", False, SMALL_GPT),
        ("bytes", False, {"family": "mamba", "width": 16}),
    ],
)
def test_stock_transformers_gives_the_same_ids_logits_and_text(tmp_path, kind, bos, model):
    recipe = write_recipe(tmp_path, text_shards(tmp_path, kind, bos), model=model)
    run = train(recipe, tmp_path / "run")
    export_model(run.folder, tmp_path / "hf", format="hf")
    theirs, loading = AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(loading.values())
    their_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    ours, tokenizer = load_model(run.folder, CPU)[0], run.curriculum.tokenizer()
    assert their_tokenizer.eos_token_id == theirs.config.eos_token_id == tokenizer.info.eod_id
    for text in TEXTS:
        ids = their_tokenizer(text, return_tensors="pt").input_ids
        assert ids[0].tolist() == [tokenizer.info.bos_id] * bos + tokenizer.encode(text)
        torch.testing.assert_close(theirs(ids).logits, ours.logits(ids), rtol=1e-4, atol=1e-5)
    written = theirs.generate(**their_tokenizer("def", return_tensors="pt"), max_new_tokens=8)
    expected = sample(run.folder, prompt="def", temperature=0, max_tokens=8)["text"]
    assert their_tokenizer.decode(written[0], skip_special_tokens=True) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_safetensors_export_is_enough_to_rebuild_any_family(shards, tmp_path, family):
    recipe = write_recipe(tmp_path, shards, model=least_table(family), train={"steps": 2})
    run = train(recipe, tmp_path / "run")
    export_model(run.folder, tmp_path / "out", format="safetensors")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config.pop("bos_id") is None
    rebuilt = build_model(resolve_model(config.pop("model")), **config).eval()
    getattr(rebuilt, "net", rebuilt).load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    ids = torch.tensor([list(b"the cat sat")])
    assert torch.equal(rebuilt.logits(ids), load_model(run.folder, CPU)[0].logits(ids))


def test_the_export_records_its_step_results_and_hashes(run, tmp_path, command):
    command("export", run.folder, "--format", "safetensors", "-o", tmp_path)
    last = run.metrics()[-1]
    expected = {key: last[key] for key in ("step", "tokens", "loss", "eval")}
    assert json.loads((tmp_path / "metrics.json").read_text()) == expected
    manifest = ExportManifest.read(tmp_path)
    assert manifest.data_digest == run.data_digest
    assert not any(file.fault(tmp_path) for file in manifest.files)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_new_export_replaces_the_last_when_asked_and_keeps_the_users_files(run, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert export_model(run.checkpoints()[0], tmp_path, format="hf")["step"] == 0
    before = folder_bytes(tmp_path)
    for format in ("hf", "safetensors"):
        with pytest.raises(LmprepError, match="--replace"):
            export_model(run.folder, tmp_path, format=format)
    export_model(run.checkpoints()[0], tmp_path, format="hf")
    assert folder_bytes(tmp_path) == before
    files = export_model(run.folder, tmp_path, format="safetensors", replace=True)["files"]
    assert (tmp_path / "README.md").read_text() == "mine"
    assert {p.name for p in tmp_path.glob("[!.]*")} == {*files, "README.md", "manifest.json"}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors(run))


@pytest.mark.parametrize("exported_before", [False, True])
def test_a_file_of_the_users_is_never_overwritten(run, tmp_path, exported_before):
    if exported_before:
        export_model(run.checkpoints()[0], tmp_path, format="hf")
    (tmp_path / "config.json").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(LmprepError, match=r"config\.json is in the way"):
        export_model(run.folder, tmp_path, format="hf", replace=True)
    assert {path: path.read_bytes() for path in before} == before


def test_an_export_cut_short_can_be_run_again(run, tmp_path):
    files = export_model(run.folder, tmp_path, format="hf")["files"]
    (tmp_path / "manifest.json").unlink()
    (tmp_path / "model.safetensors").unlink()
    export_model(run.folder, tmp_path, format="hf")
    assert [file.path for file in ExportManifest.read(tmp_path).files] == files


def test_mistakes_are_named_before_anything_is_written(run, shards, tmp_path):
    recipe = write_recipe(tmp_path, shards, model={"family": "neon"}, train={"steps": 1})
    neon, out = train(recipe, tmp_path / "neon").folder, tmp_path / "out"
    for source, target, options, message in [
        (neon, out, {"format": "hf"}, "use --format safetensors"),
        (run.folder, out, {"format": "gguf"}, "safetensors or hf"),
        (run.folder, out, {"format": "hf", "push": "a/b/c"}, "USER/NAME"),
        (run.folder, neon, {"format": "hf"}, "is a run folder"),
        (run.folder, run.checkpoint, {"format": "hf"}, "is a checkpoint folder"),
    ]:
        with pytest.raises(LmprepError, match=message):
            export_model(source, target, **options)
    assert not out.exists()
