"""`pipeflow talk`: picks the transport and runs the local agent on it."""

import argparse
import sys
import tempfile
from pathlib import Path

from pipeflow.cli.agent import Printer, agent
from pipeflow.services.local import PiperTTSService
from pipeflow.transports.file import FileTransport, speak_to_file


async def talk(options: argparse.Namespace) -> int:
    printer = Printer()
    if options.recording is None and options.say is None:
        from pipeflow.transports.microphone import MicrophoneTransport  # needs PortAudio

        transport = MicrophoneTransport(headphones=options.headphones)
        await agent(transport, printer, ready="Listening. Press Ctrl-C to stop.")
        return int(printer.had_trouble)
    reply = options.output or _unused_name()
    with tempfile.TemporaryDirectory() as folder:
        recording = options.recording
        if recording is None:
            recording = Path(folder, "question.wav")
            await speak_to_file(PiperTTSService(), options.say, recording)
        await agent(FileTransport(recording, reply), printer)
    outcome = f"Wrote {reply}." if printer.heard_speech else f"Heard no speech; {reply} is empty."
    print(outcome, file=sys.stderr)
    return int(printer.had_trouble)


def _unused_name() -> Path:
    """Only a file that the user named is ever overwritten."""
    path, number = Path("reply.wav"), 1
    while path.exists():
        number += 1
        path = Path(f"reply-{number}.wav")
    return path
