"""The thread that runs the model and the store, so that the event loop never waits for them."""

import asyncio
import collections
import logging
import queue
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from rnnlm.generation.batch import Batch
from rnnlm.generation.model import Model
from rnnlm.generation.stream import Context, Stream
from rnnlm.server.store import Store

log = logging.getLogger(__name__)

DEFAULT_KEY = "_default"

# Text so far, the finished stream, or why it failed.
Event = str | Stream | Exception


@dataclass(eq=False)
class Job:
    """One request. With no key it stores nothing, and its text is sent as it is made."""

    key: str | None
    begin: Callable[[Context], Stream]
    sync: bool = False
    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    is_abandoned: bool = False  # by its client
    is_over: bool = False


class Worker:
    """A key's jobs run in order. A job is stored before it is answered, or else changes nothing."""

    def __init__(self, model: Model, store: Store) -> None:
        self._store, self._opening, self._batch = store, model.start(), Batch(model.engine)
        self._loop = asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._running: dict[Stream, Job] = {}
        # Each busy key's later jobs.
        self._waiting: dict[str, collections.deque[Job]] = {}
        self._ready: collections.deque[Job] = collections.deque()
        self._outbox: list[tuple[Job, Event]] = []
        self._thread = threading.Thread(target=self._serve, name="rnnlm worker")
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def abandon(self, job: Job) -> None:
        """Sending it again tells the worker, which may hold it in a long line."""
        job.is_abandoned = True
        self._inbox.put(job)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while True:
            while not (self._running or self._ready) or not self._inbox.empty():
                if (job := self._inbox.get()) is None:
                    return
                self._receive(job)
            while self._ready:
                self._start(self._ready.popleft())
            try:
                self._step()
            except Exception as error:  # such as no memory: these jobs fail, and later ones run
                log.error("A batch failed: %r", error)
                self._batch.streams = []
                for stream in list(self._running):
                    self._end(self._running.pop(stream), error)
            if self._outbox:
                self._loop.call_soon_threadsafe(_deliver, self._outbox)
                self._outbox = []

    def _receive(self, job: Job) -> None:
        if job.is_abandoned:
            self._drop(job)
        elif job.key in self._waiting:
            self._waiting[job.key].append(job)
        else:
            if job.key is not None:
                self._waiting[job.key] = collections.deque()
            self._ready.append(job)

    def _drop(self, job: Job) -> None:
        if job.key in self._waiting and job in self._waiting[job.key]:
            self._waiting[job.key].remove(job)
        for stream in [stream for stream, owner in self._running.items() if owner is job]:
            self._batch.streams.remove(stream)
            self._end(self._running.pop(stream), "")

    def _start(self, job: Job) -> None:
        if job.is_abandoned:
            return self._end(job, "")
        try:
            stored = job.key is not None and (
                self._store.get(job.key) or self._store.get(DEFAULT_KEY)
            )
            stream = job.begin(stored or self._opening)
        except Exception as error:
            return self._end(job, error)
        self._running[stream] = job
        return self._batch.streams.append(stream)

    def _step(self) -> None:
        finished = self._batch.step()
        for stream, job in self._running.items():
            if job.key is None and (text := stream.take()):
                self._outbox.append((job, text))
        jobs = {stream: self._running.pop(stream) for stream in finished}
        contexts = {job.key: s.context for s, job in jobs.items() if job.key is not None}
        failure = None
        try:
            if contexts:
                self._store.put(contexts, any(job.sync for job in jobs.values()))
        except (sqlite3.Error, MemoryError) as error:
            log.error("Cannot write to %s: %s", self._store.path, error)
            failure = error
        for stream, job in jobs.items():
            self._end(job, failure if failure and job.key is not None else stream)

    def _end(self, job: Job, event: Event) -> None:
        job.is_over = True
        self._outbox.append((job, event))
        if job.key is not None:
            if self._waiting[job.key]:
                self._ready.append(self._waiting[job.key].popleft())
            else:
                del self._waiting[job.key]


def _deliver(events: list[tuple[Job, Event]]) -> None:
    for job, event in events:
        job.events.put_nowait(event)
