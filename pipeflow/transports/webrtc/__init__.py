"""The server's page over WebRTC: audio as Opus tracks, and its messages on a data channel."""

from pipeflow.extras import needs_extra

with needs_extra("webrtc"):
    from pipeflow.transports.webrtc.line import WebRTCLine
    from pipeflow.transports.webrtc.offers import OfferError, checked_ice_servers, checked_offer
    from pipeflow.transports.webrtc.transport import WebRTCTransport

__all__ = ["OfferError", "WebRTCLine", "WebRTCTransport", "checked_ice_servers", "checked_offer"]
