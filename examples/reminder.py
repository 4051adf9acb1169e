"""Rings a patient about an appointment, and leaves a message if a machine answers.

pipeflow serve examples.reminder:agent
python examples/reminder.py TO FROM https://example.com/twilio Robin "Friday at 11"

The server needs TWILIO_AUTH_TOKEN, DEEPGRAM_API_KEY, OPENAI_API_KEY, CARTESIA_API_KEY and
CARTESIA_VOICE. Dialling needs TWILIO_ACCOUNT_SID and TWILIO_AUTH_TOKEN.
"""

import json
import os
import sys
from datetime import UTC, datetime, timedelta

import trio

from pipeflow import LLMContext, LLMContextAggregatorPair, ToolContext, TTSSpeakFrame, open_pipeline
from pipeflow.services.cartesia import CartesiaTTSService
from pipeflow.services.deepgram import DeepgramSTTService
from pipeflow.services.openai import OpenAILLMService
from pipeflow.transports.base import Transport
from pipeflow.transports.twilio import DialResult, TwilioAccount, dial

INSTRUCTIONS = (
    "You are ringing a patient for Harbour Dental. Once you know that you have the right person, "
    "tell them when their appointment is, and record whether they will come. Be brief."
)
# Anyone may play a machine's messages, so this one gives no details.
MESSAGE = "This is Harbour Dental with a reminder. Please call the front desk."
NOT_ANSWERED = "This line only makes calls for Harbour Dental. Please call the front desk."


async def remind(
    to: str, from_: str, url: str, name: str, time: str, account: TwilioAccount | None = None
) -> DialResult:
    """Safe to run again: it places no second call within ten minutes."""
    lately = datetime.now(UTC) - timedelta(minutes=10)
    data = {"name": name, "time": time}
    return await dial(to, from_=from_, url=url, data=data, unless_since=lately, account=account)


async def record_answer(will_come: bool, ctx: ToolContext[dict[str, str]]) -> str:
    """Record whether the patient will come. The call ends after your next words."""
    print(json.dumps({**ctx.state, "will_come": will_come}))
    ctx.end_call()
    return "Recorded. Say goodbye."


async def agent(transport: Transport) -> None:
    call, tts = transport.call, CartesiaTTSService(os.environ["CARTESIA_VOICE"])
    if call.answered_by == "fax":
        return
    if call.answered_by == "machine" or call.direction == "inbound":
        # A machine has beeped by now. With no user aggregator, no sound can cut the words short.
        words = MESSAGE if call.direction == "outbound" else NOT_ANSWERED
        stages = [transport.input(), tts, transport.output()]
        async with open_pipeline(stages) as pipeline:
            return await pipeline.queue_frame(TTSSpeakFrame(words))
    prompt = f"{INSTRUCTIONS}\nThe appointment: {json.dumps(call.parameters)}"
    context = LLMContext(
        [{"role": "system", "content": prompt}], tools=[record_answer], state=call.parameters
    )
    user, assistant = LLMContextAggregatorPair(context)
    stt, llm = DeepgramSTTService(), OpenAILLMService()
    stages = [transport.input(), stt, user, llm, tts, transport.output(), assistant]
    async with open_pipeline(stages) as pipeline:
        greeting = f"Hello, this is Harbour Dental. Is that {call.parameters['name']}?"
        await pipeline.queue_frame(TTSSpeakFrame(greeting))
        await pipeline.wait()


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    print(trio.run(remind, *sys.argv[1:]).outcome)
