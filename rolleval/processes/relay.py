"""Pass connections on to one of this user's servers, but only while that server has its port.

Prefect's client sends the login with every request, and connects again by itself. Given the server's own address, a
run that outlives `rolleval serve` would hand the login and its log to whoever listens there next.
"""

import socket
import threading
from contextlib import suppress
from functools import cache
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from rolleval.processes.children import HOST
from rolleval.processes.logins import host_and_port, live_login, login_file

_CHUNK_BYTES = 64 << 10


class _Relay(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN


@cache
def start_relay(url: str, login: str) -> str:
    """Return a URL that leads to `url` as long as this user's server with this login is there.

    The relay keeps its own port until this process ends, since a client's background threads may call at any time.
    """
    address = host_and_port(url)
    path = login_file(url)

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError), socket.create_connection(address) as server:
                # The check comes after connecting, or the port could change hands between the two.
                if live_login(path) == login:
                    _exchange(self.request, server)

    relay = _Relay((HOST, 0), Handler)
    threading.Thread(target=relay.serve_forever, name="rolleval-relay", daemon=True).start()
    return f"http://{HOST}:{relay.server_address[1]}{urlsplit(url).path}"


def _exchange(client: socket.socket, server: socket.socket) -> None:
    requests = threading.Thread(target=_copy, args=(client, server), name="rolleval-relay", daemon=True)
    requests.start()
    _copy(server, client)
    requests.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for chunk in iter(lambda: source.recv(_CHUNK_BYTES), b""):
            target.sendall(chunk)
    # This also ends the copying in the other direction.
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
