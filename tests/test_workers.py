import os
import sys

import loky
import pytest

from lmprep import workers
from lmprep.errors import LmprepError
from lmprep.units import parse_count
from lmprep.workers import task_runner


@pytest.mark.parametrize("threads", [True, False])
def test_results_come_in_order_and_a_failure_keeps_its_message(threads):
    with task_runner(2, threads=threads) as runner:
        assert list(runner.map(parse_count, map(str, range(100)))) == list(range(100))
        with pytest.raises(LmprepError, match="cannot read 'x'"):
            list(runner.map(parse_count, ["1", "x"]))


def test_a_dead_worker_is_explained():
    with pytest.raises(LmprepError, match="fewer --workers"), task_runner(2) as runner:
        list(runner.map(os._exit, [1]))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(LmprepError, match=r'pip install "\.\[ray\]"'), task_runner(1, "ray"):
        pass


@pytest.mark.parametrize("limit", [None, "1"])
def test_the_usable_cores_are_those_that_loky_counts(monkeypatch, limit):
    if limit:
        monkeypatch.setenv("LOKY_MAX_CPU_COUNT", limit)
    assert workers.usable_cores() == loky.cpu_count()


def test_a_container_quota_is_left_to_loky(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    monkeypatch.setattr(workers, "_CGROUP_QUOTAS", [tmp_path / "cpu.max"])
    monkeypatch.setattr(loky, "cpu_count", lambda: 77)
    assert workers.usable_cores() == 77
