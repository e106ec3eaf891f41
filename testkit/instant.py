"""An endpoint that takes next to no CPU, in a process of its own, so that a benchmark times the client alone.

It knows just enough HTTP for one chat request at a time on each connection. Its replies are the stand-in's.
"""

import asyncio
import os
import random
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.request import urlopen

import orjson

from rolleval.models.fingerprints import PROBES
from rolleval.processes.children import HOST, ChildServer
from testkit.endpoint import completion_document, reply_to
from testkit.servers import wait_for

_LENGTH = re.compile(rb"content-length: *(\d+)", re.I)


def _response(status: int, body: bytes, headers: bytes = b"Content-Type: application/json") -> bytes:
    return b"HTTP/1.1 %d -\r\n%s\r\nContent-Length: %d\r\n\r\n%s" % (status, headers, len(body), body)


_ERROR = b'{"error": {"message": "Try again."}}'
_FAULTS = (
    # What is sent, and whether the connection is then dropped.
    (b"", True),
    (_response(200, b" " * 500)[:-400], True),
    (_response(429, _ERROR), False),
    (_response(500, _ERROR), False),
    (_response(200, _ERROR), False),
    (_response(502, b"<html><h1>502 Bad Gateway</h1></html>", b"Content-Type: text/html"), False),
)


class Served(NamedTuple):
    replies: int
    first_at: float | None


class Instant(NamedTuple):
    url: str

    def served(self) -> Served:
        """Since the last call."""
        with urlopen(self.url) as response:
            return Served(*orjson.loads(response.read()))


@contextmanager
def instant_endpoint(fault_share: float = 0.0) -> Iterator[Instant]:
    with ChildServer() as server:
        command = [sys.executable, "-m", "testkit.instant", str(server.port), str(fault_share)]
        server.start(command, os.environ, cwd=Path(__file__).parents[1])
        wait_for(server, lambda: server.answers("/"))
        yield Instant(f"http://{HOST}:{server.port}/v1")


class _Service:
    def __init__(self, fault_share: float) -> None:
        self._fault_share = fault_share
        self._chance = random.Random(0)
        self._replies = 0
        self._first_at: float | None = None

    def respond(self, head: bytes, body: bytes) -> tuple[bytes, bool]:
        if head.startswith(b"GET /v1/models"):
            return _response(404, _ERROR), False
        if not body:
            served = [self._replies, self._first_at]
            self._replies = 0
            self._first_at = None
            return _response(200, orjson.dumps(served)), False
        request = orjson.loads(body)
        content = request["messages"][-1]["content"]
        prompt = content if isinstance(content, str) else content[0]["text"]
        if prompt in PROBES:
            return _response(200, orjson.dumps(completion_document(prompt, prompt=prompt))), False
        self._first_at = self._first_at or time.time()
        if self._chance.random() < self._fault_share:
            return self._chance.choice(_FAULTS)
        self._replies += 1
        reply = reply_to(prompt + request.get("user", ""))
        return _response(200, orjson.dumps(completion_document(reply, prompt=prompt))), False


class _Connection(asyncio.BufferedProtocol):
    def __init__(self, service: _Service) -> None:
        self._service = service
        self._buffer = bytearray(1 << 16)
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> Any:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._received += self._buffer[:nbytes]
        head, ended, body = self._received.partition(b"\r\n\r\n")
        if not ended or ((length := _LENGTH.search(head)) and len(body) < int(length[1])):
            return
        self._received = b""
        response, is_dropped = self._service.respond(head, body)
        self._transport.write(response)
        if is_dropped:
            self._transport.close()


async def _serve(port: int, service: _Service) -> None:
    server = await asyncio.get_running_loop().create_server(lambda: _Connection(service), HOST, port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), _Service(float(sys.argv[2]))))
