"""Server-sent events, of which providers' protocols need only the data."""

from collections.abc import AsyncIterator


async def events_in(chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    """The data of each whole event that has any."""
    begun: list[bytes] = []  # the pieces of a line that has yet to end
    data: list[bytes] = []
    follows_return = False
    async for chunk in chunks:
        # Unlike text, bytes split at just the three line endings that the format has.
        lines = chunk.splitlines(keepends=True)
        if follows_return and chunk.startswith(b"\n"):
            del lines[0]
        follows_return = chunk.endswith(b"\r")
        for line in lines:
            if line[-1] not in b"\r\n":
                begun.append(line)
                continue
            if begun:
                line, begun = b"".join([*begun, line]), []
            if line.startswith(b"data:"):
                data.append(line[5:].rstrip(b"\r\n").removeprefix(b" "))
            elif line[0] in b"\r\n":
                event, data = b"\n".join(data), []
                if event:
                    yield event.decode(errors="replace")
