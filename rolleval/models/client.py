"""Send one request to an endpoint, with the settings that the endpoint has been found to accept.

Requests go through aiohttp, since the `openai` package takes five times the CPU.
"""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
import orjson
from yarl import URL

from rolleval.errors import InputError
from rolleval.models.access import Credentials, KeyCommandError
from rolleval.models.aiohttp_internals import CutError, OversizedError, Transport
from rolleval.models.dialect import Dialect
from rolleval.models.model import Model, Prompt, as_one_text
from rolleval.models.rate_limits import Allowances, allowances_in
from rolleval.models.responses import Cause, Completion, Fault, interpret, parse_body, reinterpret_without_quotes
from rolleval.text import excerpt

T = TypeVar("T")

API_TIMEOUT_SECONDS = 600

_CONNECTION_ERRORS = (
    CutError,
    aiohttp.ClientError,
    aiohttp.http.HttpProcessingError,
    aiohttp.EofStream,
    OSError,
    ValueError,
)
_ENVELOPE_BYTES = 2 << 20
_BYTES_A_TOKEN = 64
_BYTES_A_TOKEN_WITH_LOGPROBS = 4096


class Exchange(NamedTuple):
    outcome: Completion | Fault
    sent: dict[str, Any]
    """The settings that were really sent."""
    allowances: Allowances


class ChatClient:
    """Asks an endpoint for completions. It may be made in any thread, but is entered and used in one event loop."""

    def __init__(self, model: Model, dialect: Dialect | None = None, most_bytes: int = 0) -> None:
        self.dialect = dialect or Dialect(model.settings, model.kind, streams=model.streams or None)
        self._model = model
        url = model.api_url or ""
        access = model.access()
        self._credentials = Credentials(access, model.flag("api_key_command"))
        self._renewal = asyncio.Lock()
        self._timeout = model.limits.timeout or API_TIMEOUT_SECONDS
        self._base = urlsplit(access.url)
        self._transports: dict[str, Transport] = {}
        self._proxy = None if model.is_local else proxy_for(url)
        self._certificates = certificates_for(url)
        # aiohttp keeps the API key from another host that a redirect leads to, but no other header.
        self._follows_redirects = not access.secrets
        has_logprobs = any("logprobs" in field for field in model.settings.extra_body)
        token_bytes = _BYTES_A_TOKEN_WITH_LOGPROBS if has_logprobs else _BYTES_A_TOKEN
        self._most_bytes = most_bytes or _ENVELOPE_BYTES + token_bytes * model.most_reply_tokens

    async def __aenter__(self) -> None:
        self._transport("")

    async def __aexit__(self, *_: object) -> None:
        while self._transports:
            await self._transports.popitem()[1].close()

    async def ask(self, prompt: Prompt, paced_limit: int | None = None) -> Exchange:
        """Send a prompt, and send it again while a refusal suggests other settings."""
        while True:
            settings = self.dialect.settings_for(prompt, paced_limit)
            outcome, sent, allowances = await self._send(prompt, settings)
            if isinstance(outcome, Fault) or outcome.error:
                outcome = reinterpret_without_quotes(as_one_text(prompt.messages), outcome)
            exchange = Exchange(self._credentials.without_secrets(outcome), sent, allowances)
            if isinstance(outcome, Completion):
                self.dialect.on_reply(prompt.key, settings)
                return exchange
            if not (outcome.is_refusal and self.dialect.adapt(outcome.own_words, settings, prompt, paced_limit)):
                return exchange
            if not self.dialect.is_worth_sending(prompt):
                return Exchange(Fault(Cause.SAME_LIMIT, ""), sent, allowances)

    async def _send(self, prompt: Prompt, settings: dict[str, Any]) -> Exchange:
        outcome: Completion | Fault
        outcome, allowances = await self.post(self._model.request_body(prompt.messages, settings))
        return Exchange(outcome, settings, allowances)

    async def post(
        self, body: dict[str, Any], read: Callable[[Any], T | None] | None = None, root_route: str = ""
    ) -> tuple[T | Completion | Fault, Allowances]:
        """Post to the model's route, or to a `root_route` outside `/v1`, such as `/tokenize`.

        `read` gets the JSON of a good response. If it returns None, the response is interpreted as usual.
        """
        credentials = self._credentials
        transport = self._transport(root_route)
        if not credentials.can_renew:
            return await self._post(transport, body, read)
        try:
            await self._renew(None)
            api_key = credentials.api_key
            outcome, allowances = await self._post(transport, body, read)
            is_refused = isinstance(outcome, Fault) and (outcome.cause is Cause.KEY or outcome.status == 403)
            if not is_refused:
                credentials.on_accepted(api_key)
                return outcome, allowances
            await self._renew(api_key)
        except KeyCommandError as error:
            return Fault(Cause.KEY_COMMAND, str(error)), Allowances()
        return (outcome, allowances) if credentials.api_key == api_key else await self._post(transport, body, read)

    def _transport(self, root_route: str) -> Transport:
        if root_route not in self._transports:
            base = self._base
            headers = self._credentials.headers()
            path = base.path.removesuffix("/v1") + root_route if root_route else base.path + route_of(self._model)
            url = URL(base._replace(path=path).geturl())
            self._transports[root_route] = Transport(url, headers, self._proxy, self._certificates, self._most_bytes)
        return self._transports[root_route]

    async def _renew(self, stale_key: str | None) -> None:
        """Run the command once, however many requests have met the same expired key."""
        async with self._renewal:
            if self._credentials.api_key == stale_key and self._credentials.may_be_stale:
                await asyncio.to_thread(self._credentials.renew)
                for transport in self._transports.values():
                    transport.set_headers(self._credentials.headers())

    async def _post(
        self, transport: Transport, body: dict[str, Any], read: Callable[[Any], T | None] | None
    ) -> tuple[T | Completion | Fault, Allowances]:
        try:
            # One deadline covers the whole request, since a body that trickles in never trips a read timeout.
            async with asyncio.timeout(self._timeout) as deadline:
                response = await transport.post(orjson.dumps(body), follows_redirects=self._follows_redirects)
        except OversizedError:
            return Fault(Cause.OVERSIZED, f"a response of more than {self._most_bytes:,} bytes"), Allowances()
        except _CONNECTION_ERRORS as error:
            if deadline.expired():
                return Fault(Cause.TIMEOUT, f"no reply within {self._timeout:g} s (--timeout)"), Allowances()
            return _connection_fault(error), Allowances()
        status, headers, content = response
        if read and status == 200 and isinstance(content, bytes):
            found = read(parse_body(content))
            if found:
                return found, allowances_in(headers)
        hide = self._credentials.hidden
        outcome = interpret(status, headers, content, hide) if isinstance(content, bytes) else content.outcome(hide)
        return outcome, allowances_in(headers)


def _connection_fault(error: BaseException) -> Fault:
    if isinstance(error, aiohttp.ClientHttpProxyError):
        # The error's text is not used, since it holds the proxy's URL with its password.
        return Fault(Cause.UNREACHABLE, f"the proxy answered {error.status} {excerpt(error.message, 100)}")
    if isinstance(error, aiohttp.InvalidURL):
        return Fault(Cause.UNREACHABLE, "the address of the proxy, or of a redirect, is not a URL")
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    clearest = next((link for link in reversed(chain) if isinstance(link, OSError) and str(link)), chain[-1])
    message = excerpt(getattr(clearest, "strerror", None) or str(clearest) or type(clearest).__name__)
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return Fault(Cause.UNREACHABLE, message)
    return Fault(Cause.CUT if isinstance(error, CutError) else Cause.TRANSIENT, message)


def route_of(model: Model) -> str:
    return "/chat/completions" if model.kind == "chat" else "/completions"


def proxy_for(url: str) -> str | None:
    parts = urlsplit(url)
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    exceptions = [entry.strip().removeprefix(f"{parts.scheme}://") for entry in proxies.get("no", "").split(",")]
    if not proxy or "*" in exceptions or _is_in_a_network(parts.hostname or "", exceptions):
        return None
    if proxy_bypass_environment(parts.netloc, {"no": ",".join(entry.removeprefix("*") for entry in exceptions)}):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise InputError(f"the proxy for {url} is {proxy.partition(':')[0]}://…, but only HTTP proxies are supported")
    return proxy


def certificates_for(url: str) -> ssl.SSLContext | bool:
    if not url.startswith("https:"):
        return True
    # The library is slow to import, and a loopback server has no use for it.
    import httpx2

    try:
        return httpx2.create_ssl_context()
    except OSError as error:
        raise InputError(f"cannot load the certificates that SSL_CERT_FILE or SSL_CERT_DIR names: {error}") from None


def _is_in_a_network(host: str, networks: list[str]) -> bool:
    for network in networks:
        with suppress(ValueError):
            if ip_address(host) in ip_network(network, strict=False):
                return True
    return False
