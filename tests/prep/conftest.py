import pytest

from lmprep.prep import updating
from lmprep.prep.curation import duplicates
from lmprep.prep.groups import layout, parts


@pytest.fixture
def small_groups(monkeypatch):
    """Little inputs make many groups, ranges, parts and key ranges, in this process's threads."""
    monkeypatch.setattr(layout, "GROUP_BYTES", 12_000)
    monkeypatch.setattr(parts, "ROW_GROUP_BYTES", 4_000)
    monkeypatch.setattr(parts, "PART_ROW_GROUPS", 4)
    monkeypatch.setattr(duplicates, "KEYS_PER_TASK", 500)
    monkeypatch.setattr(updating, "_WORTH_PROCESSES_BYTES", 1 << 40)
