import io
import logging
import re
import subprocess
import sys

import pytest

from pipeflow.cli.logs import CallFormatter
from pipeflow.server.calls import call_id

FORGERY = "2030-01-01 00:00:00,000 INFO 1 pipeflow [call forged] Ended"
HEAD = r"[-\d]+ [:,\d]+ ERROR \d+ \S+ \[call abc\] "


@pytest.fixture(params=["pipeflow", "another.library"])
def log(request):
    logger, handler = logging.getLogger(request.param), logging.StreamHandler(text := io.StringIO())
    handler.setFormatter(CallFormatter())
    logger.addHandler(handler)
    previous = call_id.set("abc")
    yield logger, lambda: text.getvalue().splitlines()
    call_id.reset(previous)
    logger.removeHandler(handler)


def test_a_line_of_any_logger_names_its_call_once(log):
    logger, lines = log
    logger.error("%d%% sûr", 100)
    [line] = lines()
    assert re.fullmatch(HEAD + "100% sûr", line)


@pytest.mark.parametrize("trick", ["\n", "\r", "\x85", "\u2028", "\x0b", "\x1b[1G", "\udc80"])
def test_a_callers_text_cannot_start_a_line_in_a_message_or_a_traceback(log, trick):
    logger, lines = log
    try:
        raise ValueError(f"hi{trick}{FORGERY}")
    except ValueError as error:
        logger.exception("They said %s", error)
    message, *traceback = lines()
    assert re.match(HEAD + r"They said hi\\", message)
    assert FORGERY in traceback[-1]
    assert all(re.match(HEAD + r"\| ", line) and line.isprintable() for line in traceback)


@pytest.mark.parametrize("library", ["httpx", "aioice.ice"])
def test_libraries_that_log_addresses_give_only_their_warnings(library):
    program = (
        "import logging, pipeflow.cli.logs as logs; logs.log_with_call_ids('info'); "
        f"log = logging.getLogger({library!r}); log.info('address'); log.warning('trouble')"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert [line.split()[-1] for line in ran.stderr.splitlines()] == ["trouble"]
