"""The `pipeflow` command."""

import argparse
import logging
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import trio

from pipeflow.runtime.errors import PipelineError


def main(arguments: Sequence[str] | None = None) -> int:
    # Outside the call there is nothing to tidy, and a KeyboardInterrupt in an import or at exit
    # would print a traceback or be swallowed.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    options = _parse(arguments)
    _log_in_single_lines()
    try:
        from pipeflow.cli.talk import talk  # slow, and needs the local extra

        return trio.run(_until_signalled, partial(talk, options))
    except (ImportError, OSError, PipelineError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, PipelineError) else None
        print(f"pipeflow: {cause or error}", file=sys.stderr)
        return 1


async def _until_signalled(command: Callable[[], Awaitable[int]]) -> int:
    """The first Ctrl-C or SIGTERM cancels `command`. A second ends the process at once."""
    status, failure = 0, None

    async def watch(task_status: trio.TaskStatus[None]) -> None:
        nonlocal status
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            status = 128 + await anext(signals)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        await nursery.start(watch)
        try:
            status = await command()
        except Exception as error:
            failure = error  # raised below, so that it is not wrapped in an exception group
        nursery.cancel_scope.cancel()
    if failure:
        raise failure
    return status


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pipeflow", description="Real-time voice agents on trio.")
    talk = parser.add_subparsers(dest="command", required=True).add_parser(
        "talk",
        help="talk to an agent that runs on local models",
        description="Talk to an agent that runs on local models: by default, by microphone.",
    )
    source = talk.add_mutually_exclusive_group()
    source.add_argument("recording", nargs="?", help="a WAV, FLAC, OGG or MP3 file of the caller")
    source.add_argument("--say", metavar="TEXT", help="speak TEXT to the agent")
    source.add_argument(
        "--headphones",
        action="store_true",
        help="keep the microphone on during replies, so that you can interrupt them",
    )
    talk.add_argument(
        "-o", "--output", metavar="WAV", help="the file for the replies (default: a new reply.wav)"
    )
    options = parser.parse_args(arguments)
    if options.output is not None and options.recording is None and options.say is None:
        talk.error("-o needs a recording or --say; with the microphone, replies go to the speaker")
    return options


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        cause = record.exc_info[1] if record.exc_info else None
        return f"pipeflow: {record.getMessage()}" + (f" ({cause})" if cause else "")


def _log_in_single_lines() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine())
    logging.getLogger("pipeflow").addHandler(handler)
