import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.jobs.explore.http_client import call_api, post_question
from tests.jobs.serving.stub_model import run_stub_server, wait_until


@contextlib.contextmanager
def queue_requests(server, requests):
    """Queues `requests` in order behind a blocked call, and yields the futures of their responses."""
    model, futures = server.worker.model, []
    model.is_released.clear()
    with ThreadPoolExecutor(len(requests) + 1) as pool:
        try:
            for request in [{"question": "first"}, *requests]:
                futures.append(pool.submit(post_question, server, **request))
                wait_until(lambda: model.batches and server.worker.queue_length == len(futures))
            yield futures[1:]
        finally:
            model.is_released.set()


def test_batches_group_equal_options_in_arrival_order():
    requests = [{"question": text, "answers": 2 if text == "b" else 1} for text in "abcde"]
    with run_stub_server(max_batch_size=3) as server, queue_requests(server, requests) as futures:
        server.worker.model.is_released.set()
        assert [future.result() for future in futures] == [
            (200, {"question": request["question"], "answer_count": request["answers"]}) for request in requests
        ]
    assert server.worker.model.batches == [["first"], ["a", "c", "d"], ["b"], ["e"]]


def test_failed_question_does_not_fail_its_batch():
    requests = [{"question": text} for text in ("a", "invalid", "b", "crash", "c")]
    with run_stub_server() as server, queue_requests(server, requests) as futures:
        server.worker.model.is_released.set()
        responses = [future.result() for future in futures]
    assert [(status, body.get("question") or body["error"]) for status, body in responses] == [
        (200, "a"),
        (400, "Invalid question."),
        (200, "b"),
        (500, "/api/ask failed; see the server's log."),
        (200, "c"),
    ]


def test_full_queue_returns_503_until_it_drains():
    with run_stub_server(max_queue_length=2) as server:
        with queue_requests(server, [{"question": "a"}]):
            assert post_question(server, "b") == (503, {"error": "The queue is full (2 requests); retry later."})
            assert call_api(server, "health") == {"model_type": "stub", "step": 7, "queue_length": 2}
        assert post_question(server, "b")[0] == 200


def test_shutdown_answers_queued_requests():
    with run_stub_server() as server, queue_requests(server, [{"question": "a"}]) as (future,):
        threading.Timer(0.4, server.worker.model.is_released.set).start()
        server.shutdown()
        assert future.result()[0] == 200
