"""Post to one URL through aiohttp.

A session spends three quarters of a request's CPU on building objects that are the same every time. So where no
proxy or redirect is in the way, a ready-made head goes straight onto a connection from the session's pool.
"""

import asyncio
import ssl
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from yarl import URL

from rolleval.models.responses import StreamedReply

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=5)
# Servers close an idle connection after 5 s, and a request that is sent just then would fail.
_KEEPALIVE_SECONDS = 4
_REDIRECTS = (301, 302, 303, 307, 308)


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes | StreamedReply


class OversizedError(Exception):
    pass


class CutError(Exception):
    """The body of a response with the status 200 began, and did not end."""


class Transport:
    """Posts requests to one URL. It must be made, used and closed in one event loop."""

    def __init__(
        self, url: URL, headers: Mapping[str, str], proxy: str | None, trust: ssl.SSLContext | bool, most_bytes: int
    ) -> None:
        self._url = url
        self._proxy = proxy
        self._most_bytes = most_bytes
        self._pool = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS, ssl=trust)
        self._session = aiohttp.ClientSession(connector=self._pool, timeout=_TIMEOUT)
        self._is_direct = proxy is None
        self.set_headers(headers)

    def set_headers(self, headers: Mapping[str, str]) -> None:
        self._headers = headers
        self._template = aiohttp.ClientRequest("POST", self._url, headers=headers, loop=asyncio.get_running_loop())
        fields = (f"{name}: {value}" for name, value in self._template.headers.items() if name != "Content-Length")
        self._head = "\r\n".join([f"POST {self._url.raw_path_qs} HTTP/1.1", *fields, "Content-Length: "]).encode()

    async def close(self) -> None:
        await self._session.close()

    async def post(self, body: bytes, *, follows_redirects: bool) -> Response:
        if self._is_direct:
            response = await self._post_directly(body)
            if response.status not in _REDIRECTS or not follows_redirects:
                return response
            self._is_direct = False
        # The headers go with the request, since aiohttp would also show a session's headers to a proxy.
        async with self._session.post(
            self._url, data=body, headers=self._headers, proxy=self._proxy, allow_redirects=follows_redirects
        ) as reply:
            return Response(reply.status, reply.headers, await self._read(reply.status, reply.headers, reply.content))

    async def _post_directly(self, body: bytes) -> Response:
        connection = await self._pool.connect(self._template, [], _TIMEOUT)
        try:
            protocol = connection.protocol
            socket = connection.transport
            if protocol is None or socket is None:
                raise aiohttp.ServerDisconnectedError
            protocol.set_response_params(read_until_eof=True)
            socket.write(b"%s%d\r\n\r\n%s" % (self._head, len(body), body))
            head, stream = await protocol.read()
            while head.code < 200:
                head, stream = await protocol.read()
            response = Response(head.code, head.headers, await self._read(head.code, head.headers, stream))
        except BaseException:
            connection.close()
            raise
        connection.release()
        return response

    async def _read(
        self, status: int, headers: Mapping[str, str], stream: aiohttp.StreamReader
    ) -> bytes | StreamedReply:
        is_streamed = status == 200 and headers.get("content-type", "").startswith("text/event-stream")
        content = b""
        events = StreamedReply() if is_streamed else None
        try:
            while not stream.at_eof() and (chunk := await stream.readany()):
                if events:
                    events.feed(chunk)
                else:
                    content += chunk
                if (events.size if events else len(content)) > self._most_bytes:
                    raise OversizedError
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            if status == 200:
                raise CutError from error
            raise
        return events or content
