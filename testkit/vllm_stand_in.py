"""A stand-in for `vllm serve`, for GPU layouts and failures that a CPU cannot produce.

Each start appends its arguments and environment to STAND_IN_STARTS. STAND_IN_LOG is printed before a failed
start, STAND_IN_DIE_AFTER is a number of requests, and STAND_IN_DELAY the seconds that a reply takes.
"""

import json
import os
import signal
import sys
from pathlib import Path

from aiohttp import web

from testkit.endpoint import Call, StandIn, error


def main() -> None:
    with Path(os.environ["STAND_IN_STARTS"]).open("a") as starts:
        print(json.dumps({"arguments": sys.argv[1:], "environment": dict(os.environ), "pid": os.getpid()}), file=starts)
    if log := os.environ.get("STAND_IN_LOG"):
        sys.exit(log)

    def behave(call: Call) -> web.Response | None:
        if server.requests > float(os.environ.get("STAND_IN_DIE_AFTER", "inf")):
            os._exit(1)
        return None if call.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}" else error(401, "No.")

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    server = StandIn(behave, float(os.environ.get("STAND_IN_DELAY", "0")))
    server.app.router.add_get("/health", health)
    server.port = int(sys.argv[sys.argv.index("--port") + 1])
    with server:
        signal.pause()


if __name__ == "__main__":
    main()
