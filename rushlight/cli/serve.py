"""`rushlight serve`."""

import os
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from rushlight.cli import output
from rushlight.cli.options import ModelOptions, WriterOptions, load_writer, option

if TYPE_CHECKING:
    from rushlight.api.model import Model
    from rushlight.server.roles import Role

_server = partial(typer.Option, rich_help_panel="Server")
_model = partial(option, metavar="MODEL", rich_help_panel="Model")


def serve(
    model: ModelOptions,
    writer: WriterOptions,
    host: Annotated[str, _server(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, _server(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 8080,
    api_key: Annotated[
        str | None, _server(metavar="KEY", envvar="RUSHLIGHT_API_KEY", help="Every route but /health then needs it.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _server(metavar="ORIGIN", help="Let web pages from there call the server. Repeatable.")
    ] = None,
    max_requests: Annotated[int, _server(metavar="N", min=1, help="Running and waiting together.")] = 64,
    max_request_tokens: Annotated[
        int, _server(metavar="N", min=1, help="The most that one request may have read, and written.")
    ] = 131072,
    embedding_model: Annotated[str | None, _model(help="A second model, for /v1/embeddings.")] = None,
    rerank_model: Annotated[str | None, _model(help="A cross-encoder, for /v1/rerank.")] = None,
) -> None:
    """Answer OpenAI's API over HTTP.

      rushlight serve -m model.gguf
      rushlight serve -m model.gguf --embedding-model sentence-transformers/all-MiniLM-L6-v2

    Give a client the base URL http://127.0.0.1:8080/v1. It needs the serve extra.
    """
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise typer.BadParameter("--api-key cannot be empty, or start or end with a space")
    from rushlight.server.serving import serve_once_loaded

    serve_once_loaded(
        partial(_load, model, writer, embedding_model, rerank_model),
        *(host, port, api_key, allow_origin or (), max_requests, max_request_tokens),
        ready=lambda serving: output.notice(f"serving {', '.join(serving.names)} at {serving.url}"),
    )


def _load(main: ModelOptions, writer: WriterOptions, embedder: str | None, reranker: str | None) -> "dict[Role, Model]":
    """The options for loading belong to --model. The others share only its threads and backend."""
    from rushlight.api.loading import load
    from rushlight.server.serving import by_role

    model = None
    if main.model or os.environ.get("RUSHLIGHT_MODEL"):
        model = main.load(**writer.arguments())
    elif not (embedder or reranker):
        model = load_writer(main.arguments() | writer.arguments())
    elif main.context or main.lora or main.quantize or writer != WriterOptions():
        raise typer.BadParameter("the options for loading a model apply to --model, which is not given")
    other = partial(load, backend=main.backend, threads=main.threads or None)
    return by_role(model, other(embedder) if embedder else None, other(reranker) if reranker else None)
