import pytest

import lmprep
from tests.shards.helpers import random_texts, write_jsonl
from tests.train import own_model
from tests.train.helpers import train, write_recipe

ODD_NAME = "<b>&_%"


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """Every stage's folder. The run has two phases, a rollback, a resume and an amendment."""
    folder = tmp_path_factory.mktemp("project")
    odd = write_jsonl(folder / "odd.jsonl", [*random_texts(300, seed=1), "", None])
    plain = write_jsonl(folder / "plain.jsonl", random_texts(600, seed=2))
    lmprep.ingest([f"{ODD_NAME}={odd}", plain], folder / "corpus", val_fraction=0.05, workers=1)
    lmprep.train_tokenizer(folder / "corpus", folder / "tokenizer", vocab_size=320)
    lmprep.shard(folder / "corpus", folder / "shards", tokenizer=folder / "tokenizer", workers=1)
    recipe = write_recipe(
        folder,
        model={"family": own_model.FAMILY},
        phase=[{"name": "$x^$ <i>", "until": 0.5, "weights": {ODD_NAME: 3, "plain": 1}}, {}],
        train={"steps": 24},
        optimizer={"name": "adamw", "lr": 0.01},
        schedule={"warmup_steps": 0},
        guard={"spike_factor": 2, "skip_steps": 2},
        checkpoint={"every_steps": 4},
    )
    with pytest.MonkeyPatch.context() as patch:
        own_model.plant(patch, recipe, {13: "spike"})
        train(recipe, folder / "run", stop_after=16)
    train(recipe, folder / "run", "train.steps=28", amend=True)
    return folder
