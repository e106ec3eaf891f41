import json

import pytest

from testkit.web import LoopbackService
from tests.support import FULL, toml


@pytest.fixture
def watch(tmp_path, endpoint, rows, store):
    """Writes a watch file. Each model is a name, or a table."""

    def write(*models, **top):
        tables = [{"api_url": endpoint.url} | ({"model": m} if isinstance(m, str) else m) for m in models or ["m"]]
        usual = {"store": store, "datasets": [FULL], "data": {FULL: rows}, "settle": "0s", "models": tables}
        path = tmp_path / "team.toml"
        path.write_text(toml(usual | top))
        return path

    return write


@pytest.fixture
def webhook():
    from aiohttp import web

    async def receive(request):
        service.received.append(json.loads(await request.read()))
        return web.Response(status=service.status)

    service = LoopbackService()
    service.received, service.status = [], 200
    service.app.router.add_post("/{secret}", receive)
    with service:
        service.url = f"{service.address}/a-secret-path"
        yield service
