"""Phone calls through Twilio: Media Streams, transfers and outbound calls."""

from pipeflow.transports.twilio.account import TwilioAccount
from pipeflow.transports.twilio.outbound import DialResult, dial
from pipeflow.transports.twilio.stream import TwilioTransport

__all__ = ["DialResult", "TwilioAccount", "TwilioTransport", "dial"]
