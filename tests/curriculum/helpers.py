"""Small sources whose every window is recognisable, and recipes for them."""

import json
import random
import string
from pathlib import Path

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.tables import key_text, merged, value_text


def texts(count, seed, longest=30):
    draw = random.Random(seed)
    letters = string.ascii_letters + string.digits
    return ["".join(draw.choices(letters, k=draw.randint(1, longest))) for _ in range(count)]


# "Z" comes first and "é" last, by the bytes of their names.
TRAIN = {"a": texts(60, 1), "b": texts(25, 2), "Z": texts(12, 3), "é": texts(40, 4)}
VAL = {"a": texts(8, 5)}
LATER = {"Added": texts(20, 6)}


def write_recipe(folder, shards, **tables):
    """A recipe of 10 steps of 4 x 8 tokens, with `tables` laid over it. None removes a key."""
    paths = [str(path) for path in shards] if isinstance(shards, list) else str(shards)
    base = {"data": {"shards": paths, "seq_len": 8}, "train": {"batch_size": 4}}
    if not {"tokens", "steps", "epochs"} & set(tables.get("train", ())):
        base["train"]["steps"] = 10
    table = _without_none(merged(base, tables))
    path = Path(folder, "recipe.toml")
    path.write_text("".join(f"{key_text(k)} = {value_text(v)}\n" for k, v in table.items()))
    return path


def _without_none(value):
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list) else value


def planned(folder, shards, **tables):
    return prepare(write_recipe(folder, shards, **tables))


def reloaded(curriculum, folder):
    """As a run would read it back."""
    return Curriculum.from_stored(json.loads(json.dumps(curriculum.to_stored(folder))), folder)
