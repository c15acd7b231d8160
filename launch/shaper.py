"""A TCP proxy on loopback that behaves like a slower network. It needs no privileges.

All connections share each direction's rate, as workers share the server's link.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading

from gradwire.algorithms.planning.costs import PAYLOAD_SHARE
from gradwire.core.settings.address import Address

_SLICE_SECONDS = 0.004  # of the link's time, forwarded at once
_MIN_SLICE_BYTES = 1500
_MAX_SLICE_BYTES = 2**18


class _Direction:
    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.carried = 0
        self.free_at = 0.0


class Shaper:
    """Rates are in bytes a second; "down" is from the target to those who connect."""

    def __init__(self, target: Address, down_rate: float, up_rate: float, round_trip: float = 0.0) -> None:
        self.down, self.up = _Direction(down_rate), _Direction(up_rate)
        self.round_trip = round_trip
        self._target = target
        self._loop = asyncio.new_event_loop()
        self._connections: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="gradwire-shaper", daemon=True)
        self._thread.start()
        self._server = asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        self.address = Address("127.0.0.1", self._server.sockets[0].getsockname()[1])

    def cut(self) -> None:
        """Break every open connection. New ones are still taken."""
        asyncio.run_coroutine_threadsafe(self._cut(), self._loop).result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _listen(self) -> asyncio.Server:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = self._loop.create_task(self._connect(reader, writer))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

        return await asyncio.start_server(accept, "127.0.0.1", 0)

    async def _cut(self) -> None:
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(self._target.host, self._target.port)
            with contextlib.closing(far_writer):
                await asyncio.gather(self._pump(reader, far_writer, self.up), self._pump(far_reader, writer, self.down))

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: _Direction) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(4096)
        with contextlib.closing(writer):
            await asyncio.gather(self._take(reader, direction, in_flight), self._give(writer, in_flight))

    async def _take(
        self, reader: asyncio.StreamReader, direction: _Direction, in_flight: asyncio.Queue[tuple[float, bytes]]
    ) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(
                int(min(_MAX_SLICE_BYTES, max(_MIN_SLICE_BYTES, direction.rate * _SLICE_SECONDS)))
            ):
                now = self._loop.time()
                direction.free_at = max(direction.free_at, now) + len(data) / (direction.rate * PAYLOAD_SHARE)
                direction.carried += len(data)
                await in_flight.put((direction.free_at + self.round_trip / 2, data))
                await asyncio.sleep(direction.free_at - now - 2 * _SLICE_SECONDS)  # early, so the link never idles
        await in_flight.put((0.0, b""))

    async def _give(self, writer: asyncio.StreamWriter, in_flight: asyncio.Queue[tuple[float, bytes]]) -> None:
        is_open = True
        while (item := await in_flight.get())[1]:
            await asyncio.sleep(item[0] - self._loop.time())
            try:
                if is_open:
                    writer.write(item[1])
                    await writer.drain()
            except OSError:
                is_open = False
