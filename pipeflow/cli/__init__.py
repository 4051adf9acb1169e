"""The `pipeflow` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

import trio

from pipeflow.runtime.errors import PipelineError

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    _log_in_single_lines()
    try:
        from pipeflow.cli.talk import talk  # slow, and needs the local extra

        return trio.run(talk, options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ImportError, OSError, PipelineError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, PipelineError) else None
        print(f"pipeflow: {cause or error}", file=sys.stderr)
        return 1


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
    if options.output and options.recording is None and options.say is None:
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
