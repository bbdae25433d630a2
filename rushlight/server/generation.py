"""What chat and text completions share: starting the choices, reading them in turn, and the frame of the answer."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rushlight.api.generation.prompt import Prompt
from rushlight.api.generation.results import Chunk
from rushlight.api.generation.stream import Stream
from rushlight.server.answers import Caller, Event
from rushlight.server.errors import Refusal
from rushlight.server.requests import MOST_CHOICES, Generation
from rushlight.server.service import Service


class Choices:
    """The replies to one request: `n` for each prompt. Reply `i` to a prompt is the solo run with the seed plus `i`."""

    def __init__(self, service: Service, request: Generation, caller: Caller, id_prefix: str) -> None:
        self.service, self.request, self.caller = service, request, caller
        self.model = service.pick("chat", request.model)
        self.head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.names[self.model],
        }
        self.streams: list[Stream] = []

    def start(self, prompts: Sequence[Prompt], param: str, max_tokens: int | None, settings: dict[str, Any]) -> None:
        request, count, read = self.request, len(prompts) * self.request.n, 0
        if count > MOST_CHOICES:
            raise Refusal(400, f"{param} and n make {count} choices, and the limit is {MOST_CHOICES}", param=param)
        if max_tokens is None:
            max_tokens = max(1, self.service.request_tokens // count)
        self.service.require_tokens(count * min(max_tokens, self.model.context), "max_tokens")
        for prompt in prompts:
            for index in range(request.n):
                seed = None if request.seed is None else (request.seed + index) % 2**64
                stream = self.model.stream(prompt, seed=seed, max_tokens=max_tokens, **settings)
                self.streams.append(self.caller.adopt(stream))
                read += len(stream.prompt_ids)
                self.service.require_tokens(read, param)

    def chunks(self) -> Iterator[tuple[int, Chunk | None]]:
        """A chunk of each unfinished choice in turn, with that choice's index. None is its end."""
        readers = {index: stream.chunks() for index, stream in enumerate(self.streams)}
        while readers:
            for index, reader in list(readers.items()):
                if (chunk := next(reader, None)) is None:
                    del readers[index]
                yield index, chunk

    def whole(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self.head, "object": kind, "choices": choices, "usage": self._usage()}

    def events(self, kind: str, choices: Iterator[dict[str, Any]]) -> Iterator[Event]:
        with_usage = self.request.stream_options.include_usage
        for choice in choices:
            yield Event({**self.head, "object": kind, "choices": [choice], **({"usage": None} if with_usage else {})})
        if with_usage:
            yield Event(self.whole(kind, []))

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many replies it has."""
        timings = [stream.timings for stream in self.streams]
        prompts, written = timings[:: self.request.n], sum(each.output_tokens for each in timings)
        read = sum(each.prompt_tokens for each in prompts)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }
