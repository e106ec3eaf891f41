"""Send a notification to a Prefect block or a webhook. A failure to deliver it is logged, and stops nothing."""

import logging
from collections.abc import Callable
from functools import partial

import httpx2
from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from tenacity import Retrying, retry_if_not_exception_type, stop_after_attempt, wait_exponential

from rolleval.command_results import Notice
from rolleval.errors import InputError
from rolleval.service.watch import Watch
from rolleval.service.watch_fields import Secret
from rolleval.tasks.secrets import read_secret

log = logging.getLogger(__name__)

_RETRYING = Retrying(
    retry=retry_if_not_exception_type(InputError),
    stop=stop_after_attempt(3),
    wait=wait_exponential(exp_base=4),
    reraise=True,
)
_TIMEOUT_SECONDS = 10
_MOST_CHARS = 3000
# Chat services read these characters as links and mentions, and a failure's text may quote a model.
_INERT = str.maketrans({"<": "‹", ">": "›", "@": "@\u200b"})


def notify(watch: Watch, notification: Notice, link: str | None) -> None:
    settings = watch.fields.notify
    if not settings or notification.event not in settings.on:
        return
    subject = f"rolleval {watch.name}: {notification.subject}".translate(_INERT)
    body = "\n".join(filter(None, [notification.text[:_MOST_CHARS].translate(_INERT), link]))
    if settings.block:
        _send(f"the block {settings.block}", partial(_to_block, settings.block, subject, body))
    if settings.webhook:
        document = {"watch": watch.name, "event": notification.event, "subject": subject, "text": f"{subject}\n{body}"}
        _send("the webhook", partial(_to_webhook, settings.webhook, {**document, "url": link}))


def _send(recipient: str, deliver: Callable[[], None]) -> None:
    try:
        return _RETRYING(deliver)
    except InputError as error:
        reason = str(error)
    except httpx2.HTTPStatusError as error:
        reason = f"status {error.response.status_code}"
    except Exception as error:  # Each block has errors of its own, whose text may hold a secret URL.
        reason = type(error).__name__
    log.warning("A notice did not reach %s: %s.", recipient, reason)
    return None


def _to_block(slug: str, subject: str, body: str) -> None:
    try:
        block = Block.load(slug)
    except (ValueError, KeyError):
        raise InputError("the Prefect server has no such block") from None
    if not isinstance(block, NotificationBlock):
        raise InputError("it is no notification block")
    with block.raise_on_failure():
        block.notify(body, subject)  # type: ignore[unused-coroutine]


def _to_webhook(url: Secret, document: dict[str, str | None]) -> None:
    # At the level INFO the client logs each URL, and a webhook's URL is a secret.
    logging.getLogger("httpx2").setLevel(logging.WARNING)
    httpx2.post(read_secret(url).get_secret_value().strip(), json=document, timeout=_TIMEOUT_SECONDS).raise_for_status()
