"""HTTP and WebSockets, written once for every hosted provider."""
