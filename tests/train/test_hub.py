"""The real `huggingface_hub` client, against a stand-in for the Hub on the loopback address."""

import json

import pytest

from lmprep.errors import LmprepError
from lmprep.train.export.exporting import ExportManifest, export_model
from tests.train.helpers import train, write_recipe
from tests.train.hub_server import hub_server


@pytest.fixture
def server(monkeypatch):
    with hub_server(monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    return train(write_recipe(folder, train={"steps": 1}), folder / "run").folder


def exported(folder):
    return {f.path: (folder / f.path).read_bytes() for f in ExportManifest.read(folder).files}


def test_a_push_sends_the_export_and_nothing_else_to_a_private_repository(
    run, server, tmp_path, command
):
    (tmp_path / "notes.txt").write_text("mine")
    flags = ["--format", "hf", "-o", tmp_path, "--json"]
    command("export", run, *flags)
    assert not server.created
    done = command("export", run, *flags, "--push", "me/tiny")
    assert json.loads(done.stdout)["url"] == f"{server.url}/me/tiny"
    assert server.files == exported(tmp_path)
    assert server.created[0].get("private") or server.created[0]["visibility"] == "private"


def test_a_card_is_replaced_on_the_hub_unless_somebody_edited_it(run, server, tmp_path):
    export_model(run, tmp_path / "a", format="safetensors", push="me/tiny")
    export_model(run, tmp_path / "b", format="hf", push="me/tiny")
    assert server.files["README.md"] == (tmp_path / "b/README.md").read_bytes()
    edited = server.files["README.md"] = server.files["README.md"].replace(b"A model", b"My model")
    export_model(run, tmp_path / "b", format="hf", push="me/tiny")
    assert server.files["README.md"] == edited


def test_passing_failures_are_tried_again(run, server, tmp_path):
    server.failures = [503, None, 429]
    export_model(run, tmp_path, format="safetensors", push="me/tiny")
    assert not server.failures
    assert server.files == exported(tmp_path)


def test_a_hub_that_stays_down_leaves_the_export_whole(run, server, tmp_path):
    server.failures = [500] * 100
    with pytest.raises(LmprepError, match=r"HTTP 500.*is complete"):
        export_model(run, tmp_path, format="safetensors", push="me/tiny")
    assert len(server.created) == 4
    assert "model.safetensors" in exported(tmp_path)


def test_a_refused_token_is_not_tried_again_or_shown(run, server, tmp_path, monkeypatch, command):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    flags = ["--format", "safetensors", "-o", tmp_path, "--push", "me/tiny"]
    message = command("export", run, *flags, fails=True).stderr
    assert "write access" in message
    assert "trying again" not in message
    assert "hf_wrong" not in message
