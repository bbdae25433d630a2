"""Runs a request's work on a thread of its own, sends what that yields, and stops it when the client leaves.

The thread never waits for the network, so a slow reader holds up nobody. The limit on tokens bounds what piles up.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rushlight.api.generation.stream import Stream
from rushlight.server.errors import Refusal

EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

T = TypeVar("T")


@dataclass(frozen=True)
class Event:
    """One of many in a streamed answer. Work that yields anything else yields just that, as the whole answer."""

    data: dict[str, Any]


class Caller:
    """The work's link to its client. `dismiss` may come from any thread."""

    def __init__(self) -> None:
        self.reason: Refusal | None = None
        self._streams: list[Stream] = []

    def adopt(self, stream: Stream) -> Stream:
        self._streams.append(stream)
        self.check()
        return stream

    def dismiss(self, reason: str) -> None:
        self.reason = self.reason or Refusal(503, reason)
        for stream in self._streams:
            stream.cancel()

    def check(self) -> None:
        if self.reason:
            raise self.reason

    def attending(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.check()
            yield item


Work = Callable[[Caller], Iterator[Event | dict[str, Any]]]
Piece = bytes | Response | Refusal | None  # an event, a whole answer, a failure, or the end


class Answer(Response):
    """The status waits for the work's first result, so that a request which cannot start gets a plain error."""

    def __init__(self, work: Work, callers: set[Caller]) -> None:
        super().__init__()
        self.work, self.callers = work, callers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, pieces, caller = asyncio.get_running_loop(), asyncio.Queue[Piece](), Caller()

        def deliver(piece: Piece) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            caller.dismiss("the client has left")

        threading.Thread(target=self._produce, args=(caller, deliver), daemon=True).start()
        self.callers.add(caller)
        watcher = asyncio.create_task(watch())
        try:
            first = await pieces.get()
            if isinstance(first, Refusal | Response):
                await (first.response() if isinstance(first, Refusal) else first)(scope, receive, send)
            else:
                await _send_events(first, pieces, send)
        finally:
            watcher.cancel()
            caller.dismiss("the request has ended")
            self.callers.discard(caller)

    def _produce(self, caller: Caller, deliver: Callable[[Piece], None]) -> None:
        try:
            for result in caller.attending(self.work(caller)):
                if isinstance(result, Event):
                    # ASCII, since some clients take U+2028 for the end of a line.
                    deliver(_event(to_json(result.data, ensure_ascii=True)))
                else:
                    return deliver(Response(to_json(result), media_type="application/json"))
            deliver(None)
        except Exception as error:
            deliver(Refusal.of(error))


async def _send_events(piece: Piece, pieces: asyncio.Queue[Piece], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    while isinstance(piece, bytes):
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        piece = await pieces.get()
    await send(
        {"type": "http.response.body", "body": _event(piece.body() if isinstance(piece, Refusal) else b"[DONE]")}
    )


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
