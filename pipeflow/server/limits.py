"""What one process and one call may use."""

from attrs import field, frozen
from attrs.validators import ge, gt

from pipeflow.transports.base import IDLE_SECONDS


@frozen(kw_only=True)
class Limits:
    calls: int = field(default=500, validator=gt(0))
    # The share of its core above which a process takes no more calls.
    load: float = field(default=0.85, validator=gt(0))
    message_bytes: int = field(default=8 << 20, validator=gt(0))
    # From connecting until the caller has said who they are.
    handshake_seconds: float = field(default=10.0, validator=gt(0))
    call_seconds: float = field(default=4 * 3600.0, validator=gt(0))
    # How long a call may go on with neither side speaking.
    idle_seconds: float = field(default=IDLE_SECONDS, validator=gt(0))
    # How long calls may go on once the server has been told to stop.
    drain_seconds: float = field(default=600.0, validator=ge(0))
