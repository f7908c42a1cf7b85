"""Many connections at once, with every request accounted for.

wrk does not count a request that is never answered, and cannot time the 503s alone.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections import defaultdict

from helpers.servers import LOOPBACK, http_headers

NO_ANSWER = 0
PATIENCE_S = 10.0
RETRY_PAUSE_S = 0.1


class Crowd:
    def __init__(self, port: int, body: bytes) -> None:
        headers = {**http_headers(), "Host": f"{LOOPBACK}:{port}", "Content-Length": len(body)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._port = port
        self._request = f"POST /mcp HTTP/1.1\r\n{lines}\r\n".encode() + body
        self._delays: dict[int, list[float]] = defaultdict(list)

    def run(self, connections: int, seconds: float) -> dict[int, list[float]]:
        """The seconds that each request took, connecting included, by HTTP status."""

        async def everyone() -> None:
            end = time.perf_counter() + seconds
            await asyncio.gather(*(self._member(end) for _ in range(connections)))

        asyncio.run(everyone())
        return self._delays

    async def _member(self, end: float) -> None:
        while (started := time.perf_counter()) < end:
            try:
                await self._use_connection(started, end)
            except (OSError, EOFError, asyncio.TimeoutError):
                self._delays[NO_ANSWER].append(time.perf_counter() - started)
            await asyncio.sleep(RETRY_PAUSE_S)

    async def _use_connection(self, started: float, end: float) -> None:
        opening = asyncio.open_connection(LOOPBACK, self._port)
        reader, writer = await asyncio.wait_for(opening, PATIENCE_S)
        try:
            status = 200
            while status == 200 and started < end:
                writer.write(self._request)
                status = await asyncio.wait_for(read_status(reader), PATIENCE_S)
                self._delays[status].append(time.perf_counter() - started)
                started = time.perf_counter()
        finally:
            writer.close()


async def read_status(reader: asyncio.StreamReader) -> int:
    """Take one whole reply."""
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.findall(rb"(?i)content-length: *(\d+)", head)[0]))
    return int(head.split()[1])
