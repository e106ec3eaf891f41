"""Relays in front of a loopback server. One counts requests and can go away, and one gives S3 a provider's faults."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self
from urllib.parse import urlsplit

from aiohttp import ClientSession, web
from botocore.auth import S3SigV4Auth  # type: ignore[import-untyped]
from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]
from botocore.credentials import Credentials  # type: ignore[import-untyped]
from yarl import URL

from rolleval.processes.children import HOST
from testkit.environment import QUIET
from testkit.loops import LoopThread
from testkit.web import LoopbackService

_REQUEST_LINE = re.compile(rb"([A-Z]{3,7}) (\S+) HTTP/1\.1\r\n")

S3Fault = Literal[
    "ignores create-only",
    "refuses create-only",
    "refuses deletes",
    "refuses replacing",
    "lacks bulk deletes",
    "refuses checksums",
    "refuses writes",
]


class Relay:
    """Also serves as an HTTP proxy, which sends everything to the one server whatever host is asked for."""

    def __init__(self, target_url: str, host: str = HOST) -> None:
        self.requests: Counter[str] = Counter()
        """By method, with S3's listings as LIST."""
        self.heads: list[bytes] = []
        """The first bytes of each connection."""
        self._target_port = urlsplit(target_url).port
        self._host = host
        self._port = 0
        self._writers: set[asyncio.StreamWriter] = set()
        self._thread = LoopThread()

    @property
    def address(self) -> str:
        return f"http://{self._host}:{self._port}"

    def __enter__(self) -> Self:
        self._thread.run(self._listen())
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.run(self._close())
        self._thread.close()

    @contextmanager
    def away(self) -> Iterator[None]:
        """Open connections are cut, and new ones refused."""
        self._thread.run(self._close())
        try:
            yield
        finally:
            self._thread.run(self._listen())

    async def _listen(self) -> None:
        self._server = await asyncio.start_server(self._relay, self._host, self._port, backlog=2048)
        self._port = self._server.sockets[0].getsockname()[1]

    async def _close(self) -> None:
        self._server.close()
        while len(asyncio.all_tasks()) > 1:
            for writer in self._writers:
                writer.transport.abort()
            await asyncio.sleep(0.01)

    async def _relay(self, client_reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError), self._tracked(client):
            head = await client_reader.readuntil(b"\r\n\r\n")
            self.heads.append(head)
            self._count(head)
            server_reader, server = await asyncio.open_connection(HOST, self._target_port)
            with self._tracked(server):
                if head.startswith(b"CONNECT "):
                    client.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    server.write(head)
                await asyncio.gather(self._copy(client_reader, server), self._copy(server_reader, client))

    @contextmanager
    def _tracked(self, writer: asyncio.StreamWriter) -> Iterator[None]:
        self._writers.add(writer)
        try:
            yield
        finally:
            self._writers.discard(writer)
            writer.close()

    async def _copy(self, source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while chunk := await source.read(1 << 20):
                self._count(chunk)
                target.write(chunk)
                await target.drain()
        target.close()

    def _count(self, chunk: bytes) -> None:
        # A client waits for each response, so a request begins a chunk.
        line = _REQUEST_LINE.match(chunk)
        if line:
            self.requests["LIST" if b"list-type=" in line[2] else line[1].decode()] += 1


class FaultyS3(LoopbackService):
    """This relay makes a real S3 server act like a provider, or a policy, that lacks something."""

    def __init__(self, target_url: str, *faults: S3Fault) -> None:
        super().__init__()
        self.faults = set(faults)
        self.methods: list[str] = []
        """These are the methods of every request so far."""
        self._target_url = target_url
        self._written_paths: set[str] = set()
        self.app.router.add_route("*", "/{path:.*}", self._answer)

    async def _answer(self, request: web.Request) -> web.Response:
        self.methods.append(request.method)
        body = await request.read()
        refusal = self._refusal_of(request)
        if refusal:
            status, code = refusal
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            return web.Response(status=status, text=error, content_type="application/xml")
        if request.method == "PUT":
            self._written_paths.add(request.path)
        return await self._pass_on(request, body)

    def _refusal_of(self, request: web.Request) -> tuple[int, str] | None:
        is_bulk_delete = request.method == "POST" and "delete" in request.query
        has_checksum = "x-amz-sdk-checksum-algorithm" in request.headers
        refusals: dict[S3Fault, tuple[bool, int, str]] = {
            "refuses create-only": ("If-None-Match" in request.headers, 501, "NotImplemented"),
            "refuses deletes": (is_bulk_delete or request.method == "DELETE", 403, "AccessDenied"),
            "refuses replacing": (request.method == "PUT" and request.path in self._written_paths, 403, "AccessDenied"),
            "lacks bulk deletes": (is_bulk_delete, 501, "NotImplemented"),
            "refuses checksums": (has_checksum, 403, "SignatureDoesNotMatch"),
            "refuses writes": (request.method not in ("GET", "HEAD"), 403, "AccessDenied"),
        }
        for fault, (applies, status, code) in refusals.items():
            if applies and fault in self.faults:
                return status, code
        return None

    async def _pass_on(self, request: web.Request, body: bytes) -> web.Response:
        dropped = {"host", "authorization", "expect"}
        if "ignores create-only" in self.faults:
            dropped.add("if-none-match")
        headers = {name: value for name, value in request.headers.items() if name.lower() not in dropped}
        # The client's signature covers the dropped headers, so the request is signed anew.
        signed = AWSRequest(request.method, self._target_url + request.raw_path, headers, body)
        credentials = Credentials(QUIET["AWS_ACCESS_KEY_ID"], QUIET["AWS_SECRET_ACCESS_KEY"])
        S3SigV4Auth(credentials, "s3", QUIET["AWS_DEFAULT_REGION"]).add_auth(signed)
        url = URL(signed.url, encoded=True)
        async with (
            ClientSession(auto_decompress=False) as session,
            session.request(request.method, url, headers=dict(signed.headers), data=body or None) as reply,
        ):
            kept = {name: value for name, value in reply.headers.items() if name.lower() != "transfer-encoding"}
            return web.Response(status=reply.status, headers=kept, body=await reply.read())
