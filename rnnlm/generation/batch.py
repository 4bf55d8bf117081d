"""Steps many streams together. They may join and leave between steps."""

import collections
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from rnnlm.generation.engine import Engine, most_rows
from rnnlm.generation.stream import Stream
from rnnlm.kernels.choice import FREE

# Multiply-adds in one run: a few milliseconds, after which text is shown and streams can join.
_WORK_A_RUN = 200_000_000
_FEWEST_STEPS = 8
# Finished streams that may wait for an earlier one.
_MOST_WAITING = 4096


class Batch:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._most_rows = engine, most_rows(engine.layers)
        self._work_a_token = sum(layer.parameter_count for layer in engine.layers[1:])
        self.streams: list[Stream] = []

    def step(self) -> list[Stream]:
        """Move the streams on by a few tokens. Those that have finished leave, and are returned."""
        going = [stream for stream in self.streams if stream.steps_left]
        running, waiting = going[: self._most_rows], going[self._most_rows :]
        if running:
            self._run(running)
        finished = [stream for stream in self.streams if not stream.steps_left]
        self.streams = waiting + [stream for stream in running if stream.steps_left]
        return finished

    def follow(self, stream: Stream) -> Iterator[str]:
        """Add a stream, and yield its text as it is made."""
        self.streams.append(stream)
        while stream.steps_left:
            self.step()
            if text := stream.take():
                yield text

    def finish(self, streams: Iterable[Stream]) -> Iterator[Stream]:
        """Run the streams, many at once, and yield them in their order."""
        unstarted, started = iter(streams), collections.deque[Stream]()
        while True:
            room = min(self._most_rows - len(self.streams), _MOST_WAITING - len(started))
            joining = list(itertools.islice(unstarted, room))
            self.streams += joining
            started += joining
            if not started:
                return
            self.step()
            while started and not started[0].steps_left:
                yield started.popleft()

    def _run(self, streams: list[Stream]) -> None:
        rows = len(streams)
        writer = self._engine.writer(rows)
        choices = writer.choices
        affordable = max(_WORK_A_RUN // (rows * self._work_a_token), _FEWEST_STEPS)
        needed = max(stream.steps_left for stream in streams)
        steps = int(min(choices.steps, affordable, needed, *(s.steps_ahead for s in streams)))

        choices.forced[:steps, :rows], choices.boosts[:steps, :rows] = FREE, 0
        choices.tokens[0, :rows] = [stream.last for stream in streams]
        for row, stream in enumerate(streams):
            stream.prepare(choices, row, steps)
        states = np.array([stream.state for stream in streams])
        writer.run(states, steps, repeatably=any(stream.is_seeded for stream in streams))

        tokens = choices.tokens[: steps + 1, :rows].T.tolist()
        counts = [stream.accept(ids[1:]) for stream, ids in zip(streams, tokens, strict=True)]
        states = writer.states_after(counts)
        for stream, state, ids, count in zip(streams, states, tokens, counts, strict=True):
            stream.state, stream.last = state.copy(), ids[count]
