"""Clients that each ask `rnnlm serve` for one line after another, on a key of their own."""

import asyncio
import json
import re
import time

from benchmarks import measure

CLIENTS, WARM_UP_SECONDS, SECONDS = 32, 0.5, 3


def serving_rate(checkpoint: str) -> measure.Figure:
    """Characters delivered a second, which are tokens for a character model."""
    process = measure.start(
        ["-m", "rnnlm", "serve", "--checkpoint", checkpoint, "--port", 0], "stderr"
    )
    assert process.stderr
    try:
        ports = (re.match(rb"Serving on \S+:(\d+)", line) for line in process.stderr)
        rate = asyncio.run(_load(int(next(filter(None, ports))[1])))
    finally:
        process.terminate()
    return measure.Figure(rate, measure.peak_megabytes(process))


async def _load(port: int) -> float:
    start = time.perf_counter() + WARM_UP_SECONDS
    counts = await asyncio.gather(*(_client(port, key, start) for key in range(CLIENTS)))
    return sum(counts) / SECONDS


async def _client(port: int, key: int, start: float) -> int:
    """Plain sockets, since the clients share the cores with the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps({"key": key, "strip_ending_token": False})
    request = f"POST /get HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    count = 0
    while True:
        writer.write(request.encode())
        length = re.search(rb"Content-Length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
        assert length
        text = json.loads(await reader.readexactly(int(length[1])))["text"]
        if (passed := time.perf_counter() - start) > SECONDS:
            writer.close()
            return count
        count += len(text) * (passed > 0)
