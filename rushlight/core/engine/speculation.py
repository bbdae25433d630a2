"""Guesses at a job's next tokens.

A step reads the guesses along with the last real token, at little extra cost because the weights are fetched once.
Each token is still sampled from its own logits, and a guess only counts when it equals the sample, so guessing changes
the speed and never the output.
"""

from typing import Protocol

from rushlight.core.models.transformer import BATCH_ROWS, Feed, Transformer

LONGEST_DRAFT = 11  # with the real token, a whole number of the kernels' register tiles


class Drafter(Protocol):
    def propose(self, ids: list[int], limit: int) -> list[int]:
        """Up to `limit` guesses. `ids` only ever grows between calls."""

    def learn(self, proposed: int, accepted: int) -> None: ...


class Lookup:
    """Guesses that the text goes on as it did when its last few tokens were last seen."""

    KEY = 3
    LONGEST_MATCH = 32

    def __init__(self) -> None:
        self.follower: dict[tuple[int, ...], int] = {}  # KEY tokens -> the position after their latest occurrence
        self.indexed = self.KEY
        self.source = 0  # where the last draft was copied from
        self.seen = 0  # len(ids) at that time
        self.doubt = 0  # each miss demands a longer match before the next draft

    def propose(self, ids: list[int], limit: int) -> list[int]:
        for position in range(self.indexed, len(ids)):
            self.follower[tuple(ids[position - self.KEY : position])] = position
        self.indexed = max(self.indexed, len(ids))
        carried_on = self.source + len(ids) - self.seen if self.source else 0
        latest = self.follower.get(tuple(ids[-self.KEY :]), 0)
        matched, self.source = max((self._match(ids, source), source) for source in (carried_on, latest))
        self.seen = len(ids)
        # The longer the text has run alike, the longer it is likely to go on.
        length = min(limit, matched - self.KEY + 1 - self.doubt)
        return ids[self.source : self.source + max(0, length)]

    def _match(self, ids: list[int], source: int) -> int:
        longest = min(source, self.LONGEST_MATCH)
        return next((back for back in range(longest) if ids[source - 1 - back] != ids[-1 - back]), longest)

    def learn(self, proposed: int, accepted: int) -> None:
        self.doubt = max(0, self.doubt - 1) if 2 * accepted >= proposed else min(self.doubt + 1, 8)


class DraftModel:
    """Guesses with a smaller model that has the same vocabulary."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.cache = model.new_cache()
        self.length = 3
        self.rest = 0  # steps to sit out; it doubles with each miss in a row
        self.misses = 0

    def propose(self, ids: list[int], limit: int) -> list[int]:
        model, guesses = self.model, list[int]()
        self.rest -= 1
        limit = min(limit, self.length, model.config.context - len(ids))
        # Every guess before the newest token was accepted, or the step would have ended there.
        self.cache.truncate(min(self.cache.length, model.prefix_slots + len(ids) - 1))
        unread = ids[self.cache.length - model.prefix_slots :]
        if self.rest >= 0 or limit < 1 or not all(0 <= token < model.config.vocab_size for token in unread):
            return guesses
        while len(unread) > BATCH_ROWS:
            model.logits([Feed(self.cache, unread[:BATCH_ROWS], outputs=0)])
            unread = unread[BATCH_ROWS:]
        while len(guesses) < limit:
            unread = [int(model.logits([Feed(self.cache, unread)])[0].argmax())]
            guesses += unread
        return guesses

    def learn(self, proposed: int, accepted: int) -> None:
        self.length = self.length + 1 if accepted == proposed else max(1, (self.length + accepted) // 2)
        self.misses = 0 if accepted else min(self.misses + 1, 6)
        self.rest = (1 << self.misses) // 4
