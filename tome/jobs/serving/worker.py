"""Runs all calls of a model on one thread, and batches the questions that arrive while it is busy."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tome.inference.predictor import Predictor
from tome.jobs.serving.errors import UnavailableError
from tome.jobs.serving.memory_state import MemoryModel, MemoryReloader, resolve_stored_documents


class AskOptions(NamedTuple):
    """The keyword arguments of `ask_all`. Only questions with equal options share a batch."""

    answers: int
    evidence: int
    within: tuple[str, ...] = ()


class _QueuedQuestion(NamedTuple):
    text: str
    options: AskOptions
    reply: Future[object]


class ModelWorker:
    """Serializes the calls of `model`, so none combines two states of its memory. Await it from one event loop."""

    def __init__(self, model: Predictor, max_batch_size: int, max_queue_length: int) -> None:
        self.model, self._max_batch_size, self._max_queue_length = model, max_batch_size, max_queue_length
        self.queue_length = 0  # requests that are waiting or running
        self._reloader = MemoryReloader(model) if isinstance(model, MemoryModel) else None
        self._executor = ThreadPoolExecutor(1, "tome-model")
        self._questions: list[_QueuedQuestion] = []
        self._questions_lock = threading.Lock()

    async def call_function[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Returns `function(*arguments)`, called on the model's thread with the latest state of the memory."""
        with self._reserve_slot():
            future = self._executor.submit(self._call_with_latest, functools.partial(function, *arguments))
            return await asyncio.wrap_future(future)

    async def ask_question(self, text: str, options: AskOptions) -> object:
        with self._reserve_slot():
            question = _QueuedQuestion(text, options, Future())
            with self._questions_lock:
                self._questions.append(question)
            self._executor.submit(self._answer_next_batch)  # a no-op if earlier batches emptied the queue
            return await asyncio.wrap_future(question.reply)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def _reserve_slot(self) -> Iterator[None]:
        if self.queue_length >= self._max_queue_length:
            raise UnavailableError(f"The queue is full ({self._max_queue_length:,} requests); retry later.")
        self.queue_length += 1
        try:
            yield
        finally:
            self.queue_length -= 1

    def _call_with_latest[T](self, function: Callable[[], T]) -> T:
        return self._reloader.call_with_latest(function) if self._reloader else function()

    def _answer_next_batch(self) -> None:
        """Answers the oldest question together with those that have the same options."""
        with self._questions_lock:
            batch = [q for q in self._questions if q.options == self._questions[0].options][: self._max_batch_size]
            self._questions = [question for question in self._questions if question not in batch]
        if batch := [question for question in batch if question.reply.set_running_or_notify_cancel()]:
            self._answer_batch(batch)

    def _answer_batch(self, batch: Sequence[_QueuedQuestion]) -> None:
        """Resolves every reply of `batch`. It bisects a failed batch, so an error reaches only its own question."""
        try:
            replies = self._call_with_latest(lambda: self._compute_replies(batch))
        except Exception as error:
            if len(batch) == 1:
                batch[0].reply.set_exception(error)
                return
        else:
            for question, reply in replies:
                question.reply.set_result(reply)
            return
        self._answer_batch(batch[: len(batch) // 2])
        self._answer_batch(batch[len(batch) // 2 :])

    def _compute_replies(self, batch: Sequence[_QueuedQuestion]) -> list[tuple[_QueuedQuestion, object]]:
        options: dict[str, Any] = batch[0].options._asdict()
        if names := options.pop("within"):
            assert isinstance(self.model, MemoryModel)
            options["within"] = resolve_stored_documents(self.model.memory, names)
        return list(zip(batch, self.model.ask_all([question.text for question in batch], **options), strict=True))
