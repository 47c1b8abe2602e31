"""A predictor that echoes its questions, and a server for it."""

import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

from tests.jobs.explore.http_client import run_server
from tome.errors import TomeError
from tome.jobs.serving.server import Limits, ModelServer


@dataclass(frozen=True)
class Echo:
    question: str
    answer_count: int


class StubModel:
    """Records its batches, blocks while `is_released` is clear, and raises on the questions `invalid` and `crash`."""

    checkpoint = SimpleNamespace(model_type="stub", step=7)

    def __init__(self):
        self.batches, self.is_released = [], threading.Event()
        self.is_released.set()

    def ask(self, question, **options) -> Echo:
        return next(self.ask_all([question], **options))

    def ask_all(self, questions, *, answers=5, evidence=3):
        self.batches.append(questions)
        assert self.is_released.wait(60)
        for question in questions:
            if error := {"invalid": TomeError("Invalid question."), "crash": RuntimeError("secret")}.get(question):
                raise error
            yield Echo(question, answers)


def run_stub_server(token=None, **limits):
    def create_server():
        server = ModelServer(token=token)
        server.attach_model(StubModel(), Limits(**limits))
        return server

    return run_server(create_server=create_server)


def wait_until(predicate, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.005)
