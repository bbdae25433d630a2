"""`rushlight serve`."""

import os
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from rushlight.cli import output
from rushlight.cli.options import ModelOptions, WriterOptions, load_writer, option
from rushlight.errors import RushlightError, log

if TYPE_CHECKING:
    from rushlight.api.model import Model
    from rushlight.server.service import Role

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
    try:
        from rushlight.server.running import Server, listen
    except ModuleNotFoundError as error:
        raise RushlightError(
            f"the server needs {error.name}: run pip install '.[serve]' in Rushlight's checkout"
        ) from None
    from rushlight.server.guards import Rules, is_loopback
    from rushlight.server.service import Service

    with listen(host, port) as listener:  # first, so that a port in use is found before a long load
        address, port = listener.getsockname()[:2]
        origins = [origin.lower().rstrip("/") for origin in allow_origin or ()]
        rules = Rules(is_loopback(address), api_key, origins, max_requests)
        if not rules.local_only and api_key is None:
            log.warning("warning: anyone who can reach %s can use this server; set --api-key", address)
        service = Service(_load(model, writer, embedding_model, rerank_model), max_request_tokens)
        server, shown = Server(service, rules), f"[{address}]" if ":" in address else address
        ready = f"serving {', '.join(service.names.values())} at http://{shown}:{port}/v1"
        server.run_until_signal(listener, partial(output.notice, ready))


def _load(main: ModelOptions, writer: WriterOptions, embedder: str | None, reranker: str | None) -> "dict[Role, Model]":
    """The options for loading belong to --model. The others share only its threads and backend."""
    from rushlight.api.loading import load
    from rushlight.server.service import natural_role

    models: dict[Role, Model] = {}
    if main.model or os.environ.get("RUSHLIGHT_MODEL"):
        model = main.load(**writer.arguments())
        models[natural_role(model)] = model
    elif not (embedder or reranker):
        models["chat"] = load_writer(main.arguments() | writer.arguments())
    elif main.context or main.lora or main.quantize or writer != WriterOptions():
        raise typer.BadParameter("the options for loading a model apply to --model, which is not given")
    if embedder:
        models["embedding"] = load(embedder, backend=main.backend, threads=main.threads or None)
    if reranker:
        models["rerank"] = load(reranker, backend=main.backend, threads=main.threads or None)
    # One small job each, so that a model in the wrong role fails now and no client waits for kernels to compile.
    if "chat" in models:
        models["chat"].generate([0, 0], max_tokens=2)
    if "embedding" in models:
        models["embedding"].embed("")
    if "rerank" in models:
        models["rerank"].rerank("", [""])
    return models
