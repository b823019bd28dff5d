"""Run independent tasks on this machine's cores or on a Ray cluster, with results in order.

A task may run twice (Ray retries one whose worker died), so it must write through
`files.staged`, give the same bytes each time, and use absolute paths.
"""

import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import loky

from lmprep.errors import LmprepError, require, suggest
from lmprep.progress import progress

Engine = Literal["local", "ray"]
Task = TypeVar("Task")
Result = TypeVar("Result")

_QUEUED_PER_WORKER = 16  # enough that one slow task does not leave the other workers idle
_CONNECT_SECONDS = 20


@dataclass(frozen=True)
class Runner:
    """`map` may be called many times; the workers, and what they cache, are kept."""

    workers: int
    _submit: Callable[[Callable[[Any], Any], Any], Callable[[], Any]]
    _ahead: int | None = None  # the most tasks whose results are not yet taken

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Results in task order. `tasks` is read lazily; the first failure is raised."""
        pending: deque[Callable[[], Result]] = deque()
        for task in tasks:
            pending.append(self._submit(function, task))
            if len(pending) >= (self._ahead or self.workers * _QUEUED_PER_WORKER):
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()

    def map_with_progress(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        label: str,
        size: Callable[[Task], int],
        unit: str = "bytes",
    ) -> list[Result]:
        results = []
        with progress(label, sum(map(size, tasks)), unit) as advance:
            for task, result in zip(tasks, self.map(function, tasks), strict=True):
                results.append(result)
                advance(size(task))
        return results


def usable_cores() -> int:
    """The cores that this process may use, allowing for affinity masks and container limits."""
    return int(loky.cpu_count())


def _exit_with_parent(parent: int) -> None:
    """Workers of a killed command must not go on writing beside its rerun."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def thread_runner(workers: int, ahead: int | None = None) -> Iterator[Runner]:
    pool = ThreadPoolExecutor(workers)
    try:
        yield Runner(workers, lambda function, task: pool.submit(function, task).result, ahead)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _processes(workers: int) -> Iterator[Runner]:
    # loky neither forks a threaded parent nor reruns the user's script in each worker.
    pool = loky.ProcessPoolExecutor(workers, initializer=_exit_with_parent, initargs=(os.getpid(),))
    try:
        yield Runner(workers, lambda function, task: pool.submit(function, task).result)
    except BrokenExecutor as error:
        raise LmprepError(
            "a worker process died, perhaps for lack of memory; run the same command again "
            "with fewer --workers: finished work is kept"
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _check_answers(address: str) -> None:
    """Ray itself would go on trying a dead address for many minutes."""
    head = urlsplit(address if "://" in address else f"//{address}")
    if head.port is not None:
        socket.create_connection((head.hostname, head.port), _CONNECT_SECONDS).close()


@contextmanager
def _ray_cluster() -> Iterator[Any]:
    """The module `ray`, joined to the caller's cluster if it has one."""
    ray = require("ray", extra="ray")
    if ray.is_initialized():
        yield ray
        return
    address = os.environ.get("RAY_ADDRESS") or "auto"
    with redirect_stdout(sys.stderr):  # Ray prints the cluster's messages where results belong
        try:
            _check_answers(address)
            ray.init(address=address, logging_level="error")
        except (OSError, ValueError) as error:
            raise LmprepError(
                f"--engine ray found no cluster at {address!r} ({error}); start one with "
                "`ray start --head`, or set RAY_ADDRESS to the head node's HOST:PORT"
            ) from error
        try:
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def _ray(ray: Any, workers: int | None) -> Iterator[Runner]:
    remote = ray.remote(name="lmprep", num_cpus=1, max_retries=5)(
        lambda function, task: function(task)
    )
    running: set[Any] = set()

    def submit(function: Callable[[Any], Any], task: Any) -> Callable[[], Any]:
        if workers and len(running) >= workers:
            ray.wait(list(running), num_returns=len(running) - workers + 1, fetch_local=False)
        reference = remote.remote(function, task)
        running.add(reference)

        def result() -> Any:
            try:
                return ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
            except ray.exceptions.RayError as error:
                raise LmprepError(
                    f"the Ray cluster lost a task ({error}); run the same command again: "
                    "finished work is kept"
                ) from error
            finally:
                running.discard(reference)

        return result

    try:
        yield Runner(workers or max(1, int(ray.cluster_resources().get("CPU", 1))), submit)
    finally:
        for reference in running:
            ray.cancel(reference, force=True)


@contextmanager
def task_runner(
    workers: int | None, engine: Engine = "local", *, threads: bool = False
) -> Iterator[Runner]:
    """Start workers. Pass `threads` when the tasks release the GIL: it saves their start-up."""
    if workers is not None and workers < 1:
        raise LmprepError(f"--workers must be at least 1, not {workers}")
    if engine == "ray":
        with _ray_cluster() as ray, _ray(ray, workers) as runner:
            yield runner
    elif engine == "local":
        workers = workers or usable_cores()
        with (thread_runner if threads or workers == 1 else _processes)(workers) as runner:
            yield runner
    else:
        raise LmprepError(f"unknown engine {engine!r}; {suggest(engine, ['local', 'ray'])}")
