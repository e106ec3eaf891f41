"""An aiohttp application on a loopback port and a thread of its own."""

import ssl
from typing import Self

from aiohttp import web

from testkit.loops import LoopThread


class LoopbackService:
    def __init__(self) -> None:
        self.app = web.Application(client_max_size=64 << 20)
        self.port = 0
        self.tls: ssl.SSLContext | None = None
        self._thread = LoopThread()
        self._runner = web.AppRunner(self.app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)

    @property
    def address(self) -> str:
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        self._thread.run(self._listen())
        return self

    def __exit__(self, *_: object) -> None:
        if not self._thread.loop.is_closed():
            self._thread.run(self._runner.cleanup())
            self._thread.close()

    async def _listen(self) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048, ssl_context=self.tls).start()
        self.port = self._runner.addresses[0][1]
