"""From a user's text to the windows of ids that calibration learns from and is judged on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rushlight.core.models.spec import ModelSpec
from rushlight.core.quant.layerwise import Sample
from rushlight.errors import RushlightError, log
from rushlight.files import text_pieces
from rushlight.tokenizers.protocol import Tokenizer

WINDOW, PROBE_WINDOW = 512, 128
HELD_OUT_WINDOWS, PROBE_WINDOWS, TRIAL_WINDOWS = 4, 6, 8
MOST_WINDOWS = 32
STREAM_BYTES = 3 << 30  # what the widest step's results may take, by default
LEAST_TOKENS = 256
LONGEST_TEXT = 64_000_000  # characters
EXCERPTS, EXCERPT_CHARACTERS = 256, 8192  # as much of a long text as is tokenized


@dataclass(frozen=True)
class Samples:
    learning: Sample
    trial: Sample  # for trying types, which needs less
    probing: Sample  # for measuring sensitivity
    held_out: Sample


def builtin_text() -> str:
    """The Python language reference, which every Python carries: English prose and code."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys(topics.values()))


def read_calibration_text(path: Path, encoding: str | None) -> str:
    text = ""
    try:
        with path.open("rb") as file:
            for piece in text_pieces(file, str(path), encoding or "utf-8-sig"):
                if len(text := text + piece) > LONGEST_TEXT:
                    log.warning("calibrating on the first %s characters of %s", f"{len(text):,}", path)
                    break
    except OSError as error:
        raise RushlightError(f"cannot read {path}: {error.strerror}") from None
    return text


def widest_row(spec: ModelSpec) -> int:
    """The most floats that a step makes of one token. An MoE layer has a row for each of the token's experts."""
    return max(2 * spec.ffn, 3 * spec.hidden, spec.experts_used * max(2 * spec.ffn, spec.hidden))


def default_windows(spec: ModelSpec) -> int:
    return max(8, min(MOST_WINDOWS, STREAM_BYTES // (2 * WINDOW * widest_row(spec) * 4)))


def samples_from(text: str, tokenizer: Tokenizer, spec: ModelSpec, windows: int) -> Samples:
    """Windows are spread evenly over the text, but for its last eighth, which is held out."""
    step = max(EXCERPT_CHARACTERS, len(text) // EXCERPTS)
    excerpts = (text[start : start + EXCERPT_CHARACTERS] for start in range(0, len(text), step))
    ids = [token for excerpt in excerpts for token in tokenizer.encode(excerpt)]
    if len(ids) < LEAST_TOKENS:
        raise RushlightError(f"the calibration text has {len(ids)} tokens, and needs at least {LEAST_TOKENS}")
    learning, held_out = ids[: len(ids) * 7 // 8], ids[len(ids) * 7 // 8 :]
    if len(learning) < 4 * spec.ffn:
        log.warning("the calibration text has only %d tokens; %d or more would do better", len(ids), windows * WINDOW)
    prefix, suffix = list(tokenizer.prefix_ids), list(tokenizer.suffix_ids if spec.kind != "decoder" else ())

    def sample(source: list[int], count: int, length: int) -> Sample:
        room = min(max(2, min(length, spec.context) - len(prefix) - len(suffix)), len(source))
        starts = np.linspace(0, len(source) - room, min(count, len(source) // room), dtype=int).tolist()
        cut = room // 4 if spec.kind == "prefix_lm" else room  # such a model's suffix ends its prompt
        framed = [prefix + source[at : at + cut] + suffix + source[at + cut : at + room] for at in starts]
        return Sample(framed, len(prefix) + cut + len(suffix) if spec.kind == "prefix_lm" else 0)

    return Samples(
        sample(learning, windows, WINDOW),
        sample(learning, min(windows, TRIAL_WINDOWS), WINDOW),
        sample(learning[len(learning) // 16 : -len(learning) // 16], PROBE_WINDOWS, PROBE_WINDOW),
        sample(held_out, HELD_OUT_WINDOWS, WINDOW),
    )
