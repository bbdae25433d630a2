"""How byte-level BPE cuts text into words before merging. A GGUF file only names the rule, so the rules are here."""

from dataclasses import dataclass
from typing import Any

from rushlight.errors import RushlightError

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _gpt4(number: str, letters: str = r"\p{L}") -> str:
    word = letters if letters == r"\p{L}" else f"[{letters}]"
    return "|".join([_CONTRACTION, f"{_LEAD}{word}+", number, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _BLANKS])


def _cased(number: str, ending: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _BLANKS])


@dataclass(frozen=True)
class Split:
    names: tuple[str, ...]  # values of tokenizer.ggml.pre; the first is the one to write
    patterns: tuple[str, ...]  # each cuts the words that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says otherwise
    nfc: bool = False


SPLITS = (
    Split(("gpt-2", "phi-2", "mpt", "olmo", "roberta-bpe", "jina-v2-code", "exaone4"), (_GPT2,)),
    Split(("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), (_DIGIT, _GPT2)),
    Split(("llama-bpe", "llama3", "llama-v3", "falcon3"), (_gpt4(_THREE_DIGITS),), whole_words=True, adds_bos=True),
    Split(("glm4", "chatglm-bpe"), (_gpt4(_THREE_DIGITS),), whole_words=True),
    Split(("dbrx", "smaug-bpe"), (_gpt4(_THREE_DIGITS),)),
    Split(("qwen2", "deepseek-r1-qwen", "megrez"), (_gpt4(_DIGIT),), nfc=True),
    Split(("qwen35",), (_gpt4(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    Split(("stablelm2",), (_gpt4(_DIGIT),)),
    Split(("tekken", "pixtral"), (_cased(_DIGIT, ""),), whole_words=True, adds_bos=True),
    Split(("gpt-4o", "llama4"), (_cased(_THREE_DIGITS, _CONTRACTION + "?"),)),
    Split(("falcon",), (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
    Split(("deepseek-coder",), ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", _DIGIT)),
    Split(("default",), (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
)


def named_split(name: str) -> Split:
    for split in SPLITS:
        if name in split.names:
            return split
    known = ", ".join(sorted(name for split in SPLITS for name in split.names))
    raise RushlightError(f"the pre-tokenizer {name!r} is not supported; known ones: {known}")


def split_pipeline(split: Split) -> dict[str, Any]:
    """The rule in the terms of a tokenizer.json."""
    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in split.patterns
    ]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    return {
        "normalizer": {"type": "NFC"} if split.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "ignore_merges": split.whole_words},
    }
