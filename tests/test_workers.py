import os
import socket
import sys
from unittest.mock import MagicMock

import pytest

from lmprep.errors import LmprepError
from lmprep.units import parse_count
from lmprep.workers import task_runner, thread_runner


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


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_a_process_pinned_to_one_core_gets_one_worker():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with task_runner(None) as runner:
            assert runner.workers == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_tasks_are_read_only_a_little_ahead_of_their_results():
    tasks = iter(range(100))
    with thread_runner(2, ahead=3) as runner:
        assert next(runner.map(str, tasks)) == "0"
    assert next(tasks) == 3


@pytest.fixture
def ray(monkeypatch):
    """A stand-in for Ray, and a loopback socket that does not listen yet as its address."""
    module = MagicMock()
    module.is_initialized.return_value = False
    monkeypatch.setitem(sys.modules, "ray", module)
    with socket.socket() as module.head:
        module.head.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{module.head.getsockname()[1]}")
        yield module


def test_a_dead_ray_address_is_refused_before_ray_retries_it(ray):
    with pytest.raises(LmprepError, match=r"no cluster at '127\.0"), task_runner(1, "ray"):
        pass
    ray.init.assert_not_called()


def test_what_ray_prints_stays_off_standard_output(ray, capsys):
    ray.head.listen()
    ray.init.side_effect = ray.shutdown.side_effect = lambda **_: print("(raylet)")
    with task_runner(1, "ray"):
        print("(autoscaler)")
    print("result")
    assert tuple(capsys.readouterr()) == ("result\n", "(raylet)\n(autoscaler)\n(raylet)\n")
