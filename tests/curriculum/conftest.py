import pytest

from tests.curriculum.helpers import LATER, TRAIN, VAL
from tests.shards.helpers import make_shards


@pytest.fixture(scope="session")
def small_shards(tmp_path_factory):
    """Several files a source, so that windows cross them."""
    return make_shards(tmp_path_factory.mktemp("small") / "shards", TRAIN, VAL, shard_tokens=150)


@pytest.fixture(scope="session")
def later_shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("later") / "shards", LATER)
