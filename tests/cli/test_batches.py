"""Retries and flow, against a local stand-in that fails on cue."""

import itertools
import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from loramux.cli.batches import Job, Sender
from loramux.cli.client import Client, RequestFailed


@pytest.fixture
def sender_to():
    script = iter(())

    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            inputs = json.loads(self.rfile.read(int(self.headers["content-length"])))["inputs"]
            status = next(script, 200)
            if status != "hang up":
                self.send_response(status)
                self.end_headers()
                self.wfile.write(
                    json.dumps(inputs if status == 200 else {"error": f"status {status}"}).encode()
                )

        def log_message(self, *_):
            pass

    def sender(statuses, retry_seconds=60):
        nonlocal script
        script = iter(statuses)
        return Sender(client, "text-classification", "m", {}, retry_seconds)

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Echo) as echo,
        Client(f"127.0.0.1:{echo.server_port}", None) as client,
    ):
        threading.Thread(target=echo.serve_forever, args=(0.01,), daemon=True).start()
        yield sender
        echo.shutdown()


def jobs(numbers):
    return (Job(number, str(number)) for number in numbers)


def test_passing_failures_lose_no_row_and_keep_the_order(sender_to):
    done = sender_to([503, 200, "hang up", 429, 200, 502, 504]).send(jobs(range(50)), 3, 4)
    assert [job.result for job in done] == [str(number) for number in range(50)]


@pytest.mark.parametrize(("status", "retry_seconds"), [(503, 0.1), (404, 60)])
def test_a_lasting_failure_ends_the_run(sender_to, status, retry_seconds):
    sender = sender_to(itertools.chain([200], itertools.repeat(status)), retry_seconds)
    with pytest.raises(RequestFailed, match=f"status {status}"):
        list(sender.send(jobs(range(50)), 3, 4))


def test_only_a_few_batches_are_read_ahead(sender_to):
    endless = itertools.count()
    with closing(sender_to([]).send(jobs(endless), 5, 2)) as done:
        assert len(list(itertools.islice(done, 100))) == 100
    assert next(endless) <= 100 + 5 * 2 * 2
