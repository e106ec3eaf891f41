"""Run a command, and turn each kind of error into a message and an exit status."""

import errno
import logging
import os
import signal
import sys

from cyclopts import CycloptsError, MissingArgumentError, UnknownOptionError

from rolleval.cli.commands import make_app
from rolleval.cli.flags import unknown_flag
from rolleval.cli.output import BAD_INPUT, INCOMPLETE, notices
from rolleval.errors import HubUnavailableError, RollevalError
from rolleval.report.terminal import NoticeHandler, say

app = make_app()

_OF_THE_INPUT = (
    *("rolleval.datasets.", "rolleval.exchange.", "rolleval.pipeline.prepare", "rolleval.pipeline.answering.preflight"),
    *("rolleval.models.local.backends", "rolleval.models.local.sizing", "rolleval.models.local.weights"),
    *("rolleval.models.shared_text", "rolleval.models.likelihood_client"),
)
"""The loggers whose notices describe a command's files and models. Those of the others tell of events, which recur."""


class _OnlyOnce(logging.Filter):
    """Lets a notice about the input through once, however often a file is read or a checkpoint is loaded."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith(_OF_THE_INPUT):
            return True
        message = record.getMessage()
        is_new = message not in self._shown
        self._shown.add(message)
        return is_new


def execute(arguments: list[str]) -> int:
    _set_up_process()
    try:
        status = app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
        return int(status or 0)
    except UnknownOptionError as error:
        offered = [name for argument in error.argument_collection for name in argument.names]
        say(notices, f"rolleval: {unknown_flag(error.token.keyword or error.token.value, offered)}", "red")
        return BAD_INPUT
    except MissingArgumentError as error:
        *_, command = app.parse_commands(arguments)[1]
        say(notices, f"rolleval: {error}", "red")
        say(notices, f"Usage: {command.usage}")
        return BAD_INPUT
    except (CycloptsError, RollevalError) as error:
        say(notices, f"rolleval: {error}", "red")
        return INCOMPLETE if isinstance(error, HubUnavailableError) else BAD_INPUT
    except KeyboardInterrupt:
        say(notices, "rolleval: interrupted. Run the same command again to go on.", "yellow")
        return INCOMPLETE
    except BrokenPipeError:
        # The reader has what it wanted, as with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        # A full disk is reported here, since scratch files are written in many places and all fail alike.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        say(notices, f"rolleval: {error.strerror}: {error.filename or 'in the temporary folder (TMPDIR)'}", "red")
        return BAD_INPUT


def _set_up_process() -> None:
    # Both signals raise KeyboardInterrupt, so that temporary files are removed as the stack unwinds.
    # SIGINT is set too, since a script's background job would otherwise ignore it.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("rolleval")
    handler = NoticeHandler(notices)
    handler.addFilter(_OnlyOnce())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)
    # These libraries log each retry, whereas rolleval reports the final failure in one message.
    for name in ("modelscope_hub", "urllib3"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
