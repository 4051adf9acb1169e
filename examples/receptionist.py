"""A dental practice's receptionist. It checks who is calling, books, remembers and transfers.

pipeflow serve examples.receptionist:agent

Needs TWILIO_AUTH_TOKEN, DEEPGRAM_API_KEY, OPENAI_API_KEY, CARTESIA_API_KEY and CARTESIA_VOICE.
Set FRONT_DESK to the number that takes transfers. To try it, be patient 1001, whose PIN is 4321.
"""

import hmac
import os
from datetime import timedelta

from attrs import define

from pipeflow import (
    LLMContext,
    LLMContextAggregatorPair,
    ToolContext,
    ToolError,
    TTSSpeakFrame,
    open_pipeline,
    tool,
)
from pipeflow.memory import CallerMemory, SQLiteStore
from pipeflow.services.cartesia import CartesiaTTSService
from pipeflow.services.deepgram import DeepgramSTTService
from pipeflow.services.openai import OpenAILLMService
from pipeflow.transports.base import Transport

FRONT_DESK = os.getenv("FRONT_DESK", "+15555550123")
GREETING = "Harbour Dental. Please say or key in your patient number."
STYLE = "You answer the phone at Harbour Dental. Speak in one or two short sentences."
BEFORE_CHECK = f"{STYLE} Get the caller's patient number, and check it. Never ask for their PIN."
ASK_FOR_PIN = "Now key in your PIN."
MOST_TRIES = 3


@define
class Patient:
    name: str
    pin: str
    wrong_pins: int = 0


# These two stand for the practice's database, which would keep a hash of each PIN.
patients = {"1001": Patient("Robin", "4321"), "1002": Patient("Sam", "8765")}
diary: dict[str, str | None] = dict.fromkeys(["Monday 9:00", "Monday 14:30", "Friday 11:00"])
store = SQLiteStore("receptionist.sqlite3", retention=timedelta(days=365))


@define
class Reception:
    """One call's tools. Those that touch the diary are on offer only after the check."""

    transport: Transport
    memory: CallerMemory
    tries: int = 0

    @tool(timeout=60)
    async def check_identity(self, patient_number: str, ctx: ToolContext) -> str:
        """Check who is calling. Give the number as digits only. This asks for the PIN itself."""
        with self.transport.secret_keys() as keys:  # so the model never has it
            await ctx.say(ASK_FOR_PIN)
            pin = await keys.read(4)
        if pin is None:
            raise ToolError("They keyed in no PIN.")
        self.tries += 1
        patient = patients.get(patient_number)
        # Counted for the patient too, or calling again would buy more guesses.
        if self.tries > MOST_TRIES or (patient and patient.wrong_pins >= 2 * MOST_TRIES):
            raise ToolError("There have been too many tries. Offer the front desk.")
        if not (patient and hmac.compare_digest(pin.encode(), patient.pin.encode())):
            if patient:
                patient.wrong_pins += 1
            raise ToolError("That number and PIN do not match.")
        patient.wrong_pins = 0
        await self.memory.identify(patient_number)
        tools = [self.appointments, self.book, self.front_desk, hang_up]
        ctx.hand_over(f"{STYLE} The caller is {patient.name}.", tools)
        return "verified"

    async def appointments(self) -> dict[str, list[str]]:
        """List the free times, and the caller's own appointments."""
        return {
            "free": [time for time, who in diary.items() if who is None],
            "own": [time for time, who in diary.items() if who == self.memory.caller],
        }

    async def book(self, time: str) -> str:
        """Book one of the free times, once the caller has agreed to it."""
        if time not in diary or diary[time] not in (None, self.memory.caller):
            raise ToolError("That time is not free.")
        diary[time] = self.memory.caller
        return "booked"

    @tool(timeout=45)
    async def front_desk(self, ctx: ToolContext) -> str:
        """Put the caller through to a person. This announces itself."""
        return await self.transport.transfer(FRONT_DESK, "I'll try the front desk.", say=ctx.say)


async def hang_up(ctx: ToolContext) -> str:
    """End the call, when the caller needs nothing more."""
    ctx.end_call()
    return "Say goodbye."


async def agent(transport: Transport) -> None:
    memory = CallerMemory(store)  # caller ID can be forged, so it unlocks nothing
    reception = Reception(transport, memory)
    tools = [reception.check_identity, reception.front_desk, hang_up]
    context = LLMContext([{"role": "system", "content": BEFORE_CHECK}], tools=tools)
    user, assistant = LLMContextAggregatorPair(context)
    listening = [transport.input(), DeepgramSTTService(), user]
    tts = CartesiaTTSService(os.environ["CARTESIA_VOICE"])
    answering = [memory, OpenAILLMService(), tts, transport.output(), assistant]
    async with open_pipeline([*listening, *answering]) as pipeline:
        await pipeline.queue_frame(TTSSpeakFrame(GREETING))
        await pipeline.wait()
