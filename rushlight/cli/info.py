"""`rushlight info`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from rushlight.cli import output
from rushlight.cli.options import Json, ModelOptions, option

LONGEST_VALUE = 100


def info(
    model: ModelOptions,
    tensors: Annotated[bool, option("--tensors", help="List each tensor with its type and shape.")] = False,
    metadata: Annotated[bool, option("--metadata", help="List the header's keys and values.")] = False,
    json: Json = False,
) -> None:
    """Describe a model without loading it.

      rushlight info -m model.gguf
      rushlight info -m openai-community/gpt2 --tensors

    Only the header is read. Names are GGUF's, whatever the format of the file.
    """
    from rushlight.api.info import info as describe

    facts = describe(
        model.model,
        context=model.context or None,
        lora=model.lora,
        quantize=model.quantize,
        cache_type=model.cache_type,
    )
    if facts["problem"]:
        output.notice(f"This file cannot run: {facts['problem']}")
    if json:
        output.write_json(facts)
        return
    _write_table(_summary(facts))
    if metadata:
        output.write_line()
        _write_table(facts["metadata"].items())
    if tensors:
        output.write_line()
        _write_table((each["name"], each["type"], each["shape"], _size(each["bytes"])) for each in facts["tensors"])


def _summary(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if facts["name"]:
        yield "name", facts["name"]
    yield "family", facts["family"] + (f" ({facts['kind']})" if "kind" in facts else "")
    if facts["parameters"]:
        yield "parameters", f"{facts['parameters']:,} in {len(facts['tensors'])} tensors"
        yield "weights", f"{_size(facts['bytes'])}, {facts['bits_per_weight']:.2f} bits each"
        yield "types", ", ".join(f"{name} {_size(size)}" for name, size in facts["types"].items())
    if facts["problem"]:
        return
    default = "" if facts["used_context"] == facts["context"] else f" ({facts['used_context']:,} in use; see --context)"
    yield "context", f"{facts['context']:,} tokens{default}"
    yield "vocabulary", f"{facts['vocab_size']:,} tokens"
    yield "layers", "{layers}, {hidden} wide, with an MLP of {ffn}".format_map(facts)
    yield "heads", "{heads} for queries and {kv_heads} for keys, {head_dim} wide".format_map(facts)
    if facts["experts"]:
        yield "experts", "{experts}, of which each token uses {experts_used}".format_map(facts)
    if facts["cache_bytes_per_token"]:
        yield "cache", f"{_size(1000 * facts['cache_bytes_per_token'])} for each 1,000 tokens"
    if facts["recurrent_state_bytes"]:
        yield "recurrent", f"{_size(facts['recurrent_state_bytes'])} of state, whatever the length"
    if facts["full_cache_bytes"]:
        yield "full context", f"{_size(facts['full_cache_bytes'])} of cache for {facts['used_context']:,} tokens"


def _size(count: int) -> str:
    unit, name = next((pair for pair in ((10**9, "GB"), (10**6, "MB")) if count >= pair[0]), (1000, "kB"))
    return f"{count / unit:.1f} {name}"


def _write_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        output.write_line("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    text = output.printable(" ".join(str(value).split()))
    return text if len(text) <= LONGEST_VALUE else text[: LONGEST_VALUE - 3] + "..."
