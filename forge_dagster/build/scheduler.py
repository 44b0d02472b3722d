"""Stages the independent steps of a build side by side.

A build goes through its nodes in a fixed order, and commits each on the calling thread. While it waits for one, the
scheduler stages later ones whose inputs are committed already. So the ledger and the report are the same as if the
steps had run one by one. The workers share one DuckDB database, and so one memory limit.

**Invariant.** A step that runs on the calling thread runs alone. That is where a step goes if it may not share the
process, as with a Python transform, and where it is tried again if it has gone wrong on a worker. So no step fails
because of another, and every error is raised where it would be without workers.
"""

import contextvars
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue

from forge_dagster.build.crash_log import CrashLog
from forge_dagster.build.publisher import Attempt, Publisher
from forge_dagster.build.work import Work, WorkSize, estimate_size
from forge_dagster.pipeline.manifest import Node
from forge_dagster.sql.engine import Engine

logger = logging.getLogger(__name__)

#: Unless forge.yaml says otherwise, at most this many steps run at once, and no more than DuckDB has threads.
MAX_STEPS = 4
#: A step with less to process is not started ahead. Its time goes to Python and to many short statements, which take
#: more CPU time beside others than alone.
MIN_BYTES = 4_000_000
#: A step is expected to need this much memory, plus a multiple of the size of its input files.
BASE_MEMORY = 250_000_000
MEMORY_PER_INPUT_BYTE = 4
#: How long the calling thread waits at a time. Not every system lets Ctrl-C end a wait.
_WAIT_SECONDS = 0.1


@dataclass
class _Worker:
    """The staging of one step on another thread."""

    node: Node
    publisher: Publisher
    memory: int
    future: Future[None] | None = None
    #: Its result. This stays None if the step has to be tried again alone.
    attempt: Attempt | None = None
    ran_out_of_memory: bool = False


class Scheduler:
    """The workers of one build. Only the calling thread may use it."""

    def __init__(
        self,
        publisher: Callable[[], Publisher],
        upcoming: Callable[[], Iterator[Work]],
        on_start: Callable[[Node], None],
        crashes: CrashLog,
    ) -> None:
        """Prepare to run steps. No thread starts until two large ones are ready.

        Args:
            publisher: Returns the build's publisher, which is replaced if its engine breaks.
            upcoming: Yields the work of the later nodes that depend on none that is still to be committed.
            on_start: Called when a worker starts on a node.
        """
        self._publisher = publisher
        self._upcoming = upcoming
        self._on_start = on_start
        self._crashes = crashes
        engine, settings = publisher().engine, publisher().compiled.config.engine
        threads, self._memory_limit = engine.resources()
        self._max_steps = settings.parallel_steps or min(threads, MAX_STEPS)
        self._threads = ThreadPoolExecutor(self._max_steps, "forge-step")
        self._running: dict[str, _Worker] = {}
        self._finished: dict[str, _Worker] = {}
        #: What workers have to tell: a message of progress, or that they have ended.
        self._news: SimpleQueue[str | _Worker] = SimpleQueue()
        self._has_new_failure = False

    def take(self, work: Work) -> Attempt | None:
        """Return the attempt at the node whose turn it is, or None if the caller has to build it alone."""
        name = work.node.name
        while not self._news.empty():
            self._receive()
        if name not in self._running and name not in self._finished:
            if not self._may_share(work) or not (self._running or self._has_company(work)):
                return None
            while not self._has_room_for(work):
                self._receive()
            self._start(work)
        while name in self._running:
            self._start_upcoming()
            self._receive()
        if self._finished[name].attempt:
            # These keep the cores busy while the caller commits.
            self._start_upcoming()
        return self._finished.pop(name).attempt

    def pause(self) -> bool:
        """Wait until no worker runs. Return whether one has failed since the last pause, and may have broken DuckDB."""
        while self._running:
            self._receive()
        has_failed, self._has_new_failure = self._has_new_failure, False
        return has_failed

    def close(self) -> None:
        """Stop the workers, and delete the files of all attempts that were not taken."""
        for worker in list(self._running.values()):
            while worker.future and not worker.future.done():
                worker.publisher.engine.stop_workers()
                wait([worker.future], _WAIT_SECONDS)
            self._end(worker)
        self._threads.shutdown()
        for worker in self._finished.values():
            if worker.attempt:
                worker.publisher.discard(worker.attempt)
        self._finished.clear()

    # Choosing what to start

    def _may_share(self, work: Work) -> bool:
        # After a crash, only running alone shows which step was at fault.
        if self._max_steps == 1 or work.node.name in self._crashes.steps:
            return False
        return self._publisher().can_run_beside_others(work)

    def _size_of(self, work: Work) -> WorkSize:
        publisher = self._publisher()
        return estimate_size(work, publisher.head, publisher.workspace.store.root)

    def _is_large(self, work: Work) -> bool:
        return self._size_of(work).to_process >= MIN_BYTES

    def _memory_for(self, work: Work) -> int:
        return BASE_MEMORY + MEMORY_PER_INPUT_BYTE * self._size_of(work).inputs

    def _worth_starting(self) -> Iterator[Work]:
        for work in self._upcoming():
            is_started = work.node.name in self._running or work.node.name in self._finished
            if not is_started and self._is_large(work) and self._may_share(work):
                yield work

    def _has_company(self, work: Work) -> bool:
        """Return whether a step is large, and another large one could run beside it."""
        if not self._is_large(work):
            return False
        room = self._memory_limit - self._memory_for(work)
        return any(self._memory_for(other) <= room for other in self._worth_starting())

    def _has_room_for(self, work: Work) -> bool:
        if not self._running:
            return True
        in_use = sum(worker.memory for worker in self._running.values())
        return len(self._running) < self._max_steps and in_use + self._memory_for(work) <= self._memory_limit

    def _start_upcoming(self) -> None:
        for work in self._worth_starting():
            if len(self._running) >= self._max_steps:
                return
            if self._has_room_for(work):
                self._start(work)

    # The life of a worker

    def _start(self, work: Work) -> None:
        publisher = self._publisher()
        publisher = replace(publisher, head=publisher.head.copy(), progress=self._news.put)
        worker = self._running[work.node.name] = _Worker(work.node, publisher, self._memory_for(work))
        self._on_start(work.node)
        self._crashes.start(work.node.name)
        worker.future = self._threads.submit(contextvars.copy_context().run, self._run, worker, work)

    def _run(self, worker: _Worker, work: Work) -> None:
        """Stage and check a step. This is the only method that runs on a worker's thread."""
        try:
            with worker.publisher.engine.worker() as engine:
                self._attempt(worker, work, engine)
        except BaseException as error:
            logger.debug("%s stopped on its worker with %s", work.node.name, type(error).__name__)
        finally:
            self._news.put(worker)

    @staticmethod
    def _attempt(worker: _Worker, work: Work, engine: Engine) -> None:
        attempt = replace(worker.publisher, engine=engine).attempt(work)
        worker.ran_out_of_memory = engine.has_run_out_of_memory
        # A step may get over a lack of memory by taking a worse way, and a broken database looks like a failed check.
        if attempt.has_error or worker.ran_out_of_memory or not engine.is_usable():
            worker.publisher.discard(attempt)
        else:
            worker.attempt = attempt

    def _receive(self) -> None:
        """Wait for the next news from a worker, and act on it."""
        news = None
        while news is None:
            with suppress(Empty):
                news = self._news.get(timeout=_WAIT_SECONDS)
        if isinstance(news, str):
            self._publisher().progress(news)
        else:
            self._end(news)

    def _end(self, worker: _Worker) -> None:
        name = worker.node.name
        self._finished[name] = worker
        del self._running[name]
        self._crashes.finish(name)
        self._has_new_failure |= worker.attempt is None
        if worker.ran_out_of_memory:
            logger.info("%s ran out of memory beside other steps, so the rest runs one by one", name)
            self._max_steps = 1
