"""`rushlight generate`."""

import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rushlight.cli import output, replies
from rushlight.cli.bulk import RayOptions
from rushlight.cli.inputs import STDIN, at_most_one, piped_input, read_input, read_json, source_name
from rushlight.cli.options import Encoding, Json, ModelOptions, SamplingOptions, WriterOptions, load_writer, option
from rushlight.errors import RushlightError

if TYPE_CHECKING:
    from rushlight.api.generation.results import Completion

OPENINGS = ("Long ago,", "The first time", "Nobody knew", "In the morning", "It is often said", "Here is how", "def")

_input = partial(option, rich_help_panel="Input")


def generate(
    sampling: SamplingOptions,
    model: ModelOptions,
    writer: WriterOptions,
    bulk: RayOptions,
    text: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Default: standard input.")] = None,
    prompt: Annotated[str | None, _input("--prompt", "-p", metavar="TEXT", help="The same as PROMPT.")] = None,
    file: Annotated[Path | None, _input("--file", "-f", metavar="FILE", help="Read the prompt from a file.")] = None,
    image: Annotated[
        list[Path] | None, _input(metavar="FILE", help="A picture, which goes before the text. Repeatable.")
    ] = None,
    messages: Annotated[Path | None, _input(metavar="FILE", help="Answer a JSON list of messages.")] = None,
    batch: Annotated[
        Path | None, _input(metavar="FILE", help='JSON Lines: each a "prompt" or "messages", with its own settings.')
    ] = None,
    input_embeddings: Annotated[
        Path | None, _input(metavar="FILE", help="Start from the rows [n, hidden] of a .npy file. PROMPT follows them.")
    ] = None,
    random_prompt: Annotated[bool, _input("--random-prompt", help="Continue a few words picked by the seed.")] = False,
    raw: Annotated[bool, _input("--raw", help="Continue the text as it is, with no chat template.")] = False,
    controls: Annotated[
        bool, _input("--controls", help="With --raw, read spelled-out control tokens as tokens.")
    ] = False,
    truncate: Annotated[
        bool, _input("--truncate", help="Cut the start of a prompt that does not fit, and say so.")
    ] = False,
    encoding: Encoding = None,
    json: Json = False,
    logprobs: Annotated[
        int | None, option(metavar="N", help="Give each token's log-probability and its N best rivals. Implies --json.")
    ] = None,
    prompt_logprobs: Annotated[
        bool, option("--prompt-logprobs", help="Score the prompt's tokens too. Implies --json.")
    ] = False,
    mode: Annotated[str | None, option(hidden=True)] = None,  # these two are chatglm.cpp's
    sync: Annotated[bool, option("--sync", hidden=True)] = False,
) -> None:
    """Write one reply, or one for each line of a file.

      rushlight generate "Name three rivers."
      rushlight generate --raw -n 40 --temp 0 "Once upon a time"
      rushlight generate --json-schema person.json -f letter.txt
      rushlight generate --batch prompts.jsonl --json > replies.jsonl

    The prompt is wrapped in the model's chat template, if it has one. Standard input is read only when no other input
    is given, or where a FILE is "-".
    """
    sources = {"PROMPT": text, "--prompt": prompt, "--file": file, "--messages": messages, "--batch": batch}
    at_most_one({**sources, "--random-prompt": random_prompt})
    at_most_one({"--input-embeddings": input_embeddings, "--messages": messages, "--batch": batch})
    if bulk.ray is not None and batch is None:
        raise typer.BadParameter("--ray needs --batch")
    if mode not in (None, "chat", "generate"):
        raise typer.BadParameter(f"--mode is chat or generate, not {mode!r}")

    from rushlight.api.generation.settings import checked

    flags = {"raw": raw or random_prompt or mode == "generate", "controls": controls, "truncate": truncate}
    flags["prompt_logprobs"] = prompt_logprobs
    settings = sampling.settings(encoding) | checked({"logprobs": logprobs, "images": image})
    settings |= {name: True for name, is_set in flags.items() if is_set}
    json = json or logprobs is not None or prompt_logprobs

    if batch is not None:
        requests = _read_batch(batch, encoding)
        with bulk.runner(model.arguments() | writer.arguments(), load_writer) as runner:
            _write_batch(runner.batch(requests.values(), **settings), list(requests), batch, json)
        return

    request: Any = text if text is not None else prompt
    if messages is not None:
        request = _read_messages(messages, encoding)
    elif random_prompt:
        settings.setdefault("seed", random.getrandbits(32))
        request = random.Random(settings["seed"]).choice(OPENINGS)
        output.notice(f"prompt: {request}")
    elif file is not None or (request is None and input_embeddings is None):
        request = read_input(file or piped_input("give a prompt, a --file or a pipe"), encoding)
        if not request:
            raise RushlightError(f"there is no prompt: {source_name(file or STDIN)} is empty")
    if input_embeddings is not None:
        request = [_read_rows(input_embeddings), *([request] if request else [])]

    if not settings.get("raw"):
        from rushlight.prompts import sandbox

        sandbox.start()  # it gets ready for the template while the model loads
    loaded = load_writer(model.arguments() | writer.arguments())
    with loaded.stream(request, **settings) as stream:
        try:
            if not json:
                replies.write_text(stream.chunks())
            result = stream.result()
        except KeyboardInterrupt:
            stream.cancel()
            replies.report(stream.result())
            raise
    if json:
        output.write_json(replies.result_data(result))
    else:
        output.write("".join(f"{replies.call_text(call)}\n" for call in result.message.tool_calls))
    replies.report(result, loaded.context)


def _read_messages(path: Path, encoding: str | None) -> Any:
    """A list of messages, or an object that holds one, as a saved chat does."""
    from rushlight.api.messages import parse_messages

    data = read_json(path, encoding)
    try:
        return parse_messages(data.get("messages", data) if isinstance(data, dict) else data)
    except RushlightError as error:
        raise RushlightError(f"{source_name(path)}: {error}") from None


def _read_batch(path: Path, encoding: str | None) -> dict[int, dict[str, Any]]:
    """The requests by line number. All are checked before any is run."""
    from rushlight.api.model import split_request
    from rushlight.api.validation import parse_json

    requests = {}
    for number, line in enumerate(read_input(path, encoding).split("\n"), start=1):
        if line.strip():
            place = f"{source_name(path)}, line {number}"
            if line.lstrip().startswith("["):
                raise RushlightError(f"{place} opens a JSON list, but a batch has one object a line (JSON Lines)")
            requests[number] = request = parse_json(line, place)
            try:
                split_request(request if isinstance(request, dict) else {})
            except RushlightError as error:
                raise RushlightError(f"{place}: {error}") from None
    if not requests:
        raise RushlightError(f"{source_name(path)} holds no requests")
    return requests


def _read_rows(path: Path) -> Any:
    import numpy as np

    try:
        rows = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TypeError, SyntaxError, TokenError, OverflowError) as error:
        raise RushlightError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if rows.dtype.kind != "f":
        raise RushlightError(f"{path} holds {rows.dtype}, but embedding rows are floats")
    return rows[0] if rows.ndim == 3 and len(rows) == 1 else rows  # a batch of one, as PyTorch leaves it


def _write_batch(results: Iterator["Completion"], line_numbers: list[int], path: Path, json: bool) -> None:
    with output.progress("generating") as advance:
        for done, number in enumerate(line_numbers):
            advance(done, len(line_numbers))
            try:
                result = next(results)
            except RushlightError as error:
                raise RushlightError(f"{source_name(path)}, line {number}: {error}") from None
            if json:
                output.write_json(replies.result_data(result))
            else:
                output.write_line("\n".join([result.text, *map(replies.call_text, result.message.tool_calls)]))
            replies.report(result)
