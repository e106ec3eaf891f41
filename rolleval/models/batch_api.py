"""Call the OpenAI Batch API through the `openai` package."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai
from openai.types import Batch
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from rolleval.control import Stop
from rolleval.models.access import NO_KEY, Credentials, KeyCommandError
from rolleval.models.batch_format import outcome_of, route_of
from rolleval.models.client import API_TIMEOUT_SECONDS
from rolleval.models.model import Model
from rolleval.models.responses import Cause, Completion, Fault, interpret, parse_body
from rolleval.models.retries import SECONDS_A_RETRY
from rolleval.text import excerpt

log = logging.getLogger(__name__)

ENDED = ("completed", "expired", "cancelled", "failed")

_TRANSIENT_CAUSES = (Cause.TRANSIENT, Cause.THROTTLED, Cause.OVERLOADED, Cause.UNREACHABLE)
_FIRST_CONTACT_SECONDS = 3
_MOST_LISTED = 2000
_SEARCH_PAUSES_SECONDS = (0, 3, 10)
# An Azure resource takes only 500 files without an expiry. This is the latest expiry that Azure and OpenAI allow.
_EXPIRY = {"anchor": "created_at", "seconds": 30 * 24 * 3600}

T = TypeVar("T")


class BatchApiError(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class BatchApi:
    def __init__(self, model: Model, stop: Stop) -> None:
        access = model.access()
        self.has_answered = False
        self.credentials = Credentials(access, model.flag("api_key_command"))
        self._model = model
        self._stop = stop
        self._refused_fields: set[str] = set()
        url = urlsplit(access.url)
        # The package's own retries could create a batch twice.
        self._sdk = openai.OpenAI(
            base_url=url._replace(query="").geturl(),
            default_query=dict(parse_qsl(url.query)),
            api_key=NO_KEY,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=not access.secrets, event_hooks={"request": [self._sign]}
            ),
            max_retries=0,
            timeout=httpx2.Timeout(model.limits.timeout or API_TIMEOUT_SECONDS, connect=5),
        )

    def close(self) -> None:
        self._sdk.close()

    def upload(self, file: IO[bytes]) -> str:
        def send(expiry: dict[str, Any]) -> str:
            file.seek(0)
            return self._sdk.files.create(file=("rolleval.jsonl", file), purpose="batch", **expiry).id

        return self._retrying(lambda: self._with_expiry("expires_after", send))

    def create(self, file_id: str) -> Batch:
        is_repeat = False

        def post(expiry: dict[str, Any]) -> Batch:
            return self._sdk.batches.create(
                input_file_id=file_id, endpoint=route_of(self._model), completion_window="24h", **expiry
            )

        def send() -> Batch:
            nonlocal is_repeat
            # A request whose response was lost may have worked, and the list may lag behind.
            for pause in _SEARCH_PAUSES_SECONDS if is_repeat else ():
                self._stop.wait(pause)
                found = self._find(file_id)
                if found:
                    return found
            is_repeat = True
            return self._with_expiry("output_expires_after", post)

        return self._retrying(send)

    def find(self, file_id: str) -> Batch | None:
        return self._retrying(lambda: self._find(file_id))

    def has_open_batches(self) -> bool:
        """Tell whether any recent batch of this account, whoever made it, still holds a place in the queue."""
        return self._retrying(lambda: any(batch.status not in ENDED for batch in self._recent_batches()))

    def retrieve(self, batch_id: str) -> Batch:
        return self._retrying(lambda: self._sdk.batches.retrieve(batch_id), has_field="status")

    def results(self, file_id: str, count: int) -> Iterator[tuple[str, Completion | Fault]]:
        """Yield each `custom_id` and outcome in a file of results. A download with fewer than `count` is repeated."""
        with tempfile.TemporaryFile() as file:

            def download() -> None:
                file.seek(0)
                file.truncate()
                with self._sdk.files.with_streaming_response.content(file_id) as response:
                    file.writelines(response.iter_bytes())
                found = sum(1 for _ in _results_in(file))
                if found < count:
                    raise ValueError(f"the file {file_id} holds {found:,} of the batch's {count:,} results")

            self._retrying(download)
            for line in _results_in(file):
                yield line["custom_id"], self.credentials.without_secrets(outcome_of(line, self.credentials.hidden))

    def _with_expiry(self, field: str, send: Callable[[dict[str, Any]], T]) -> T:
        """Make a request that gives its files an expiry, or go without one where the provider refuses that field."""
        if field not in self._refused_fields:
            try:
                return send({field: _EXPIRY})
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if field not in error.response.text:
                    raise
                self._refused_fields.add(field)
        return send({})

    def _find(self, file_id: str) -> Batch | None:
        return next((batch for batch in self._recent_batches() if batch.input_file_id == file_id), None)

    def _recent_batches(self) -> Iterator[Batch]:
        return islice(self._sdk.batches.list(limit=100), _MOST_LISTED)

    def _sign(self, request: httpx2.Request) -> None:
        # A redirect may lead to another host, such as one that serves the files.
        if request.url.netloc == self._sdk.base_url.netloc:
            request.headers.pop("Authorization", None)
            request.headers.update(self.credentials.identifying_headers())

    def _retrying(self, request: Callable[[], T], has_field: str | None = None) -> T:
        """Make a request, and repeat it for a while after a transient fault."""
        began = time.monotonic()
        backoff = wait_exponential(max=10)

        def should_retry(error: BaseException) -> bool:
            if not isinstance(error, BatchApiError) or error.fault.cause not in _TRANSIENT_CAUSES or self._stop.is_set:
                return False
            is_first_contact = not self.has_answered and error.fault.cause is Cause.UNREACHABLE
            seconds = _FIRST_CONTACT_SECONDS if is_first_contact else SECONDS_A_RETRY * self._model.limits.max_retries
            return time.monotonic() - began < seconds

        def pause(state: RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            return max(backoff(state), (isinstance(error, BatchApiError) and error.fault.retry_after) or 0)

        retrying = Retrying(retry=retry_if_exception(should_retry), wait=pause, sleep=self._stop.wait)  # type: ignore[arg-type]
        outcome: T = retrying(self._with_a_key, request, has_field)
        return outcome

    def _with_a_key(self, request: Callable[[], T], has_field: str | None) -> T:
        """Make a request, after running the command for an API key if there is none yet or the last has expired."""
        credentials = self.credentials
        try:
            if credentials.can_renew and not credentials.api_key:
                credentials.renew()
            try:
                return self._once(request, has_field)
            except BatchApiError as error:
                if not (error.fault.cause is Cause.KEY and credentials.can_renew and credentials.may_be_stale):
                    raise
            credentials.renew()
            return self._once(request, has_field)
        except KeyCommandError as error:
            raise BatchApiError(Fault(Cause.KEY_COMMAND, str(error))) from None

    def _once(self, request: Callable[[], T], has_field: str | None) -> T:
        try:
            outcome = request()
            if has_field and not getattr(outcome, has_field, None):
                raise ValueError("the response is not a batch")
        except openai.APIStatusError as error:
            response = error.response
            read = interpret(response.status_code, response.headers, response.content, self.credentials.hidden)
            fault = read if isinstance(read, Fault) else Fault(Cause.TRANSIENT, f"HTTP {response.status_code}")
            raise BatchApiError(fault) from None
        # The package hands a gateway's HTML page on as text, which has none of the fields.
        except (openai.APIError, httpx2.HTTPError, AttributeError, TypeError, ValueError) as error:
            message = excerpt(self.credentials.hidden(str(error.__cause__ or error)))
            raise BatchApiError(Fault(Cause.UNREACHABLE, message)) from None
        self.has_answered = True
        self.credentials.on_accepted(self.credentials.api_key)
        return outcome


def _results_in(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    file.seek(0)
    return (line for line in map(parse_body, file) if isinstance(line, dict) and isinstance(line.get("custom_id"), str))
