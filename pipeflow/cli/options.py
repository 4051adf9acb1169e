"""The command line."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

Number = TypeVar("Number", int, float)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pipeflow", description="Real-time voice agents on trio.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, details: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}{details}"
        )

    talk = command(
        "talk", "talk to an agent that runs on local models", ": by default, by microphone."
    )
    _add_talk(talk)
    _add_serve(
        command(
            "serve",
            "answer calls from browsers and phones",
            ". Ctrl-C hangs up on the calls under way, and SIGTERM lets them finish.",
        )
    )
    _add_token(
        command(
            "token",
            "print a token that lets its bearer call",
            ", on any server that has the same PIPEFLOW_SECRET.",
        )
    )
    _add_timeline(
        command("timeline", "draw a recorded call as an HTML page", ", and print the page's path.")
    )
    options = parser.parse_args(arguments)
    is_live = options.command == "talk" and options.recording is None and options.say is None
    if is_live and options.output is not None:
        talk.error("-o needs a recording or --say; with the microphone, replies go to the speaker")
    return options


def _add_talk(talk: argparse.ArgumentParser) -> None:
    source = talk.add_mutually_exclusive_group()
    source.add_argument("recording", nargs="?", help="a WAV, FLAC, OGG or MP3 file of the caller")
    source.add_argument("--say", metavar="TEXT", help="speak TEXT to the agent")
    source.add_argument(
        "--headphones",
        action="store_true",
        help="skip the check for echo, since the microphone can't hear the replies",
    )
    talk.add_argument(
        "-o", "--output", metavar="WAV", help="the file for the replies (default: a new reply.wav)"
    )


def _add_serve(serve: argparse.ArgumentParser) -> None:
    add = serve.add_argument
    add(
        "agent",
        nargs="?",
        metavar="module:agent",
        help="an async function of a transport, or a CallApp, in a module or a .py file "
        "(default: the demo agent, on local models)",
    )
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_number(int, 0, 65535), default=8000, help="(default: %(default)s)")
    add(
        "--workers",
        type=_number(int, 1),
        default=1,
        metavar="N",
        help="processes, one for each core to use (default: 1)",
    )
    add("--public-url", metavar="URL", help="this server's address from outside")
    add(
        "--origin",
        action="append",
        dest="origins",
        metavar="URL",
        help="another site whose pages may call; may be repeated",
    )
    add(
        "--unauthenticated",
        action="store_true",
        default=None,
        help="let anyone who can connect call, with no token or signature",
    )
    add("--fallback-number", metavar="NUMBER", help="where a phone call goes if the agent crashes")
    add(
        "--ice-server",
        action="append",
        dest="ice_servers",
        metavar="URL",
        help="a STUN server for WebRTC; may be repeated",
    )
    add("--max-calls", type=_number(int, 1), metavar="N", help="the most calls for each worker")
    add(
        "--idle-seconds",
        type=_number(float, 1),
        metavar="S",
        help="end a call on which nobody has spoken for this long",
    )
    add(
        "--drain-seconds",
        type=_number(float, 0),
        metavar="S",
        help="how long calls may go on after SIGTERM",
    )
    add("--log-level", choices=["debug", "info", "warning", "error"], default="info")


def _add_token(token: argparse.ArgumentParser) -> None:
    token.add_argument("identity", nargs="?", help="the agent gets this as transport.call.caller")
    token.add_argument(
        "--expires-in",
        type=_number(int, 1),
        default=3600,
        metavar="S",
        help="seconds for which it can start calls (default: %(default)s)",
    )


def _add_timeline(timeline: argparse.ArgumentParser) -> None:
    timeline.add_argument("recording", type=Path, help="a file that FrameRecorder wrote")
    timeline.add_argument(
        "-o", "--output", type=Path, metavar="HTML", help="(default: the same name, with .html)"
    )


def _number(kind: type[Number], least: int, most: float = math.inf) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not least <= (value := kind(text)) <= most:
            span = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {span}, not {text}")
        return value

    return number
