import json

import numpy as np
import pytest

from lmprep.curriculum.recipe.training_settings import ScheduleSettings
from lmprep.storage.records import Record, added


class Item(Record):
    name: str = ""
    count: int = 0
    share: float = 0.0
    note: str | None = None
    schedule: ScheduleSettings | None = None


@pytest.mark.parametrize(
    "item",
    [
        Item(name="caf\udce9.txt", count=2**64 - 1),  # a file name that is not UTF-8
        Item(note="null", share=float("inf")),
        Item(schedule=ScheduleSettings(warmup_steps=3)),
    ],
)
def test_json_round_trip(item):
    assert Item.from_json(item.to_json()) == item


def test_equal_values_are_stored_alike_whatever_their_type():
    given = Item(name=np.str_("a"), count=np.int64(3), share=0)
    assert given.to_json() == json.dumps(
        {"name": "a", "count": 3, "share": 0.0, "note": None, "schedule": None}
    )


@pytest.mark.parametrize(
    "stored", [{"colour": 1}, {"count": "many"}, {"schedule": {"warmup_steps": -1}}]
)
def test_reading_refuses_and_names_a_bad_key(stored):
    with pytest.raises(ValueError, match=next(iter(stored))):
        Item.model_validate(stored)


def test_a_field_added_after_a_release_is_stored_only_once_it_is_set():
    class Later(Item):
        colour: str = added("plain")

    assert Later().to_json() == Item().to_json()
    assert Later.from_json(Later(colour="red").to_json()).colour == "red"
