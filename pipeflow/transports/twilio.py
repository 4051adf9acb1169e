"""Twilio Media Streams."""

import json
from binascii import a2b_base64, b2a_base64

from pipeflow.audio import mulaw
from pipeflow.audio.vad import VAD
from pipeflow.frames import InputDTMFFrame
from pipeflow.transports.base import CallInfo
from pipeflow.transports.line import Line, Message
from pipeflow.transports.remote import RemoteTransport


class TwilioTransport(RemoteTransport):
    def __init__(self, line: Line, call: CallInfo, vad: VAD | None) -> None:
        super().__init__(line, call, vad, sample_rate=8000, chunk=0.2, lead=0.2)
        self.output().uses_marks = True
        self._stream = '""'

    def read(self, message: Message) -> None:
        data = json.loads(message)
        match data["event"]:
            case "media":
                self.hear(mulaw.decode(a2b_base64(data["media"]["payload"])), 8000)
            case "mark":
                self.output().confirm_mark(int(data["mark"]["name"]))
            case "dtmf":
                self.deliver(InputDTMFFrame(data["dtmf"]["digit"]))
            case "start":
                self._stream = json.dumps(data["start"]["streamSid"])
                self.ready.set()
            case "stop":
                self.line.close("hang_up")

    def send_audio(self, pcm: bytes) -> None:
        payload = b2a_base64(mulaw.encode(pcm), newline=False).decode()
        self._send("media", f',"media":{{"payload":"{payload}"}}')

    def send_mark(self, number: int) -> None:
        self._send("mark", f',"mark":{{"name":"{number}"}}')

    def send_clear(self) -> None:
        self._send("clear")

    def _send(self, event: str, rest: str = "") -> None:
        self.line.send(f'{{"event":"{event}","streamSid":{self._stream}{rest}}}')
