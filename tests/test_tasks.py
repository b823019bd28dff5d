import os
import sys

import pytest

from lmprep.errors import LmprepError
from lmprep.tasks import task_runner
from lmprep.units import parse_count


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
