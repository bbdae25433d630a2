"""A loaded model. Any number of threads may share one: their requests are batched, and none affects another."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from rushlight.api.embedding.embedder import Embedder, Embedding, EmbedSettings, Input, collect
from rushlight.api.embedding.reranking import Ranked, rerank
from rushlight.api.generation.prompt import Prompt, encode_prompt, encode_text, fit
from rushlight.api.generation.results import Completion
from rushlight.api.generation.settings import Origin, Settings, checked, with_defaults
from rushlight.api.generation.stream import Stream
from rushlight.api.messages import parse_messages
from rushlight.api.perplexity import Method, Perplexity, Watcher, perplexity
from rushlight.core.engine.engine import MOST_RUNNING, Engine
from rushlight.core.tasks.embedding import Pooler
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.core.tensors.tensor import Floats
from rushlight.errors import RushlightError
from rushlight.prompts import Message, Template, load_template
from rushlight.tokenizers.protocol import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

BATCH_WINDOW = 4 * MOST_RUNNING  # prompts under way at once, so that one long reply does not leave the batch empty


class Model:
    """Made by `rushlight.load`."""

    def __init__(self, name: str, checkpoint: Checkpoint, tokenizer: Tokenizer, engine: Engine, origin: Origin) -> None:
        self.name, self.checkpoint, self.tokenizer, self.engine = name, checkpoint, tokenizer, engine
        self.config, self.pooler = engine.model.config, Pooler(engine.model)
        self.origin = origin
        # Taken now, since a file may be replaced while its model is in use.
        self.file_stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in checkpoint.files]

    def __repr__(self) -> str:
        return f"<rushlight.Model {self.name!r}>"

    @property
    def context(self) -> int:
        """The most tokens that the model can attend to: prompt and reply together."""
        return self.config.context

    @cached_property
    def template(self) -> Template | None:
        """Loaded on first use, so that a broken one does not stand in the way of raw text."""
        return load_template(self.checkpoint.metadata, self.tokenizer, self.origin.get("template"))

    @cached_property
    def grammar_vocabulary(self) -> "LLTokenizer":
        from rushlight.api.generation.constraints import grammar_vocabulary

        return grammar_vocabulary(self.tokenizer, self.config.vocab_size)

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Completion:
        """The reply to a prompt.

        Text is a user's message if the model has a chat template, unless `raw` is set. A list holds either messages,
        or parts that are read as they are: text, ids and embedding rows [n, hidden].
        """
        with self.stream(prompt, **settings) as stream:
            return stream.result()

    def chat(self, messages: Sequence[Message | Mapping[str, Any]], **settings: Unpack[Settings]) -> Completion:
        """The assistant's next turn. Append the result's `message` to go on; only what is new will be read."""
        return self.generate(parse_messages(messages), **settings)

    def stream(self, prompt: Prompt, *, paced: bool = False, **settings: Unpack[Settings]) -> Stream:
        """Like `generate`, a piece at a time. A paced stream makes no token before its reader asks for it."""
        full = with_defaults(settings, self.checkpoint.metadata)
        return Stream(self, fit(self, encode_prompt(self, prompt, full), full), full, paced)

    def batch(
        self, prompts: Iterable[Prompt | Mapping[str, Any]], **settings: Unpack[Settings]
    ) -> Iterator[Completion]:
        """The replies to many prompts, worked on together and yielded in order.

        A mapping holds a "prompt" or "messages", and any settings of its own. A bad item raises in its turn.
        """
        if isinstance(prompts, str | Mapping):
            raise RushlightError("a batch is a list of prompts, not one")
        under_way: deque[Stream] = deque()
        try:
            failure = None
            for item in prompts:
                try:
                    prompt, own = split_request(item) if isinstance(item, Mapping) else (item, {})
                    under_way.append(self.stream(prompt, **{**settings, **own}))
                except RushlightError as error:
                    failure = error
                    break
                if len(under_way) >= BATCH_WINDOW:
                    yield under_way[0].result()
                    under_way.popleft()
            while under_way:
                yield under_way[0].result()
                under_way.popleft()
            if failure:
                raise failure
        finally:
            for stream in under_way:
                stream.cancel()

    def embed(self, texts: Iterable[Input], **settings: Unpack[EmbedSettings]) -> Any:
        """A float32 array [texts, dimensions], or [dimensions] for a single string.

        With `pooling="none"` it is a list, with an array [tokens, dimensions] for each text.
        """
        embedder = Embedder(self, settings)
        return collect(texts, embedder, embedder.dimensions)

    def embed_each(self, texts: Iterable[Input], **settings: Unpack[EmbedSettings]) -> Iterator[Embedding]:
        """Like `embed`, in flat memory and with each text's token counts. A bad text raises in its turn."""
        return Embedder(self, settings)(texts)

    def rerank(
        self, query: str, documents: Iterable[str], *, top: int | None = None, truncate: bool = False
    ) -> list[Ranked]:
        """The documents as a cross-encoder scores them against the query, best first."""
        return rerank(self, query, documents, top, truncate)

    def perplexity(
        self,
        text: str | Iterable[str],
        *,
        method: Method = "sliding",
        window: int | None = None,
        stride: int | None = None,
        chunks: int | None = None,
        against: "Model | None" = None,
        watch: Watcher | None = None,
    ) -> Perplexity:
        """How well the model predicts a text, given whole or in pieces, as by an open file. See docs/perplexity.md."""
        return perplexity(self, text, method, window, stride, chunks, against, watch)

    def tokenize(self, text: str, *, special: bool = True, controls: bool = False) -> list[int]:
        """The ids of a raw text. `special` adds those that the model expects around it, such as BOS."""
        return encode_text(self.tokenizer, text, prefix=special, suffix=special, controls=controls)

    def detokenize(self, ids: Sequence[int]) -> str:
        self.engine.model.check(list(ids))
        return self.tokenizer.decode(ids)

    def input_embeddings(self, ids: Sequence[int]) -> Floats:
        """The rows [len(ids), hidden] that stand for these ids in a prompt."""
        if len(ids) == 0:
            raise RushlightError("there are no ids to look up")
        return self.engine.model.embed(list(ids))


def split_request(request: Mapping[str, Any]) -> tuple[Prompt, dict[str, Any]]:
    """One item of a batch as its prompt and its own settings."""
    settings = dict(request)
    prompt, messages = settings.pop("prompt", None), settings.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise RushlightError('a request needs either "prompt" or "messages"')
    return prompt if messages is None else parse_messages(messages), checked(settings)
