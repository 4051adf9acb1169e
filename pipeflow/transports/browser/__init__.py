"""Callers in a browser: Pipecat's JavaScript client, and the server's own page."""

from pipeflow.transports.browser.page import PageTransport
from pipeflow.transports.browser.rtvi import RTVITransport

__all__ = ["PageTransport", "RTVITransport"]
