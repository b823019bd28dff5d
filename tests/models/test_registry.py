import subprocess
import sys

import pytest

from lmprep.errors import LmprepError
from lmprep.models.registry import FAMILIES, resolve_model, settings_class
from tests.models.helpers import least_table

PRESETS = [(family, preset) for family in FAMILIES for preset in settings_class(family).PRESETS]


def test_the_default_is_a_tiny_gpt():
    model = resolve_model({})
    assert (model.family, model.width, model.layers, model.heads) == ("gpt", 128, 4, 4)


@pytest.mark.parametrize(("family", "preset"), PRESETS)
def test_every_preset_has_no_fault_and_survives_being_stored(family, preset):
    model = resolve_model(least_table(family) | {"preset": preset})
    assert model.faults(vocab_size=257, seq_len=256) == []
    assert resolve_model(model.model_dump(mode="json")) == model


def test_keys_override_the_preset_and_derived_sizes_follow_them():
    model = resolve_model({"preset": "124m", "width": 384, "heads": 6})
    assert (model.layers, model.kv_heads, model.ffn_width) == (12, 6, 1024)
    assert resolve_model({"ffn_width": 100}).ffn_width == 100


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"family": "gtp"}, "model.family: .*did you mean 'gpt'"),
        ({"family": ["gpt"]}, "model.family: unknown"),
        ({"family": "my-model.py"}, "package.module:build"),
        ({"preset": "125m"}, "model.preset: .*124m"),
        ({"widht": 64}, "model.widht: .*did you mean 'width'"),
        ({"width": "wide", "heads": 0}, r"^model.width: .*\nmodel.heads: [^\n]*$"),
    ],
)
def test_faults_name_their_key(table, message):
    with pytest.raises(LmprepError, match=message):
        resolve_model(table)


def test_sizes_that_do_not_divide_are_faults():
    model = resolve_model({"width": 100, "kv_heads": 3})
    faults = model.faults(vocab_size=257, seq_len=8)
    assert [fault.partition(":")[0] for fault in faults] == ["model.heads", "model.kv_heads"]


def test_checking_a_users_model_runs_none_of_its_code(tmp_path):
    (tmp_path / "heavy").mkdir()
    (tmp_path / "heavy/__init__.py").write_text("import torch")
    script = f"""
import pathlib, sys
from lmprep.models.registry import resolve_model
for family, count in ("heavy.net:build", 0), ("absent.net:build", 1), ("gpt", 0):
    model = resolve_model({{"family": family}}, pathlib.Path({str(tmp_path)!r}))
    assert len(model.faults(vocab_size=9, seq_len=8)) == count
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
