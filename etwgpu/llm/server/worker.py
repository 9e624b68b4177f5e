"""The thread that runs the engine's steps, and its link to an event loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from etwgpu.llm.answer import Answer
from etwgpu.llm.engine.engine import Engine


class Worker:
    """`load` counts the answers that run or wait."""

    def __init__(self, engine: Engine) -> None:
        self.load = 0
        self._engine = engine
        self._has_work = threading.Event()
        self._is_closed = False
        # The events to set, and whether the loop has been asked to.
        self._due: deque[asyncio.Event] = deque()
        self._is_asked = False
        self._thread = threading.Thread(target=self._run, name="etwgpu-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @contextlib.contextmanager
    def running(self, answers: list[Answer]) -> Iterator[asyncio.Event]:
        """Gives an event that is set whenever they have something new. At the end, they are cancelled."""
        loop = asyncio.get_running_loop()
        news = asyncio.Event()

        def notify() -> None:
            # The loop is woken once for a step, and not for each of its sequences.
            self._due.append(news)
            if not self._is_asked and not loop.is_closed():
                self._is_asked = True
                loop.call_soon_threadsafe(self._announce)

        try:
            with self.counting(len(answers)):
                for answer in answers:
                    answer.sequence.notify = notify
                    answer.start()
                self._has_work.set()
                yield news
        finally:
            for answer in answers:
                answer.close()

    @contextlib.contextmanager
    def counting(self, count: int) -> Iterator[None]:
        """Adds to the load. Afterwards, it lets the engine free what ended meanwhile."""
        self.load += count
        try:
            yield
        finally:
            self.load -= count
            self._has_work.set()

    def close(self) -> None:
        self._is_closed = True
        self._has_work.set()
        self._thread.join()

    def _announce(self) -> None:
        self._is_asked = False
        while self._due:
            self._due.popleft().set()

    def _run(self) -> None:
        while not self._is_closed:
            self._has_work.wait()
            self._has_work.clear()
            self._engine.run_until(lambda: self._engine.is_idle or self._is_closed)
