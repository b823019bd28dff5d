from types import SimpleNamespace

import pytest

from lmprep.train.mirror import background
from tests.prep.servers import s3_server
from tests.train import own_model
from tests.train.helpers import (
    tiny_shards,
    write_recipe,
)
from tests.train.hub_server import hub_server
from tests.train.mirror.helpers import files_in


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Saves every second step, prunes, and with `spike` goes back from step 9 to step 4."""
    folder = tmp_path_factory.mktemp("mirrored")
    return write_recipe(
        folder,
        tiny_shards(folder / "shards"),
        model={"family": own_model.FAMILY, "dropout": 0.1},
        optimizer={"name": "adamw", "lr": 0.01},
        guard={"spike_factor": 2, "skip_steps": 4},
        checkpoint={"every_steps": 2, "keep": 1, "keep_best": False},
    )


@pytest.fixture
def spike(recipe, monkeypatch):
    own_model.plant(monkeypatch, recipe, {9: "spike"})


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    """An empty place, with `key` to mirror to it, and `files()` to read it behind lmprep's back."""
    kind = getattr(request, "param", "folder")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LMPREP_RETRY_SECONDS", "0")
    monkeypatch.setattr(background, "FIRST_PAUSE_SECONDS", 0.01)

    def described(url, files, server=None):
        return SimpleNamespace(url=url, key=f"checkpoint.mirror={url}", files=files, server=server)

    if kind == "folder":
        yield described(str(tmp_path / "mirror"), lambda: files_in(tmp_path / "mirror"))
    elif kind == "hf":
        with hub_server(monkeypatch) as server:
            yield described("hf://me/tiny", lambda: dict(server.files), server)
    else:
        with s3_server() as server:
            bucket = empty_bucket(server, tmp_path, monkeypatch)

            def files():
                return {
                    name.removeprefix("a/run/"): bucket.keys[name].value for name in bucket.keys
                }

            yield described("s3://bucket/a/run", files, server)


def empty_bucket(server, tmp_path, monkeypatch):
    from moto.s3.models import s3_backends

    for name in "AWS_PROFILE", "AWS_ENDPOINT_URL_S3":
        monkeypatch.delenv(name, raising=False)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    s3 = s3_backends["123456789012"]["aws"]
    s3.reset()
    return s3.create_bucket("bucket", "us-east-1")
