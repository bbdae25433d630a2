"""`rushlight.serve`: from models to a running server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import PositiveInt

from rushlight.api.model import Model
from rushlight.api.validation import validate
from rushlight.errors import RushlightError, log
from rushlight.server.roles import Role, natural_role


@dataclass(frozen=True)
class Serving:
    """A server that is listening."""

    url: str  # the base URL for a client
    names: tuple[str, ...]  # of its models
    stop: Callable[[], None]  # from any thread; requests under way get a few seconds to finish


def serve(
    model: Model | None = None,
    *,
    embedding_model: Model | None = None,
    rerank_model: Model | None = None,
    host: str = "127.0.0.1",
    port: int = 8080,
    api_key: str | None = None,
    allow_origins: Sequence[str] = (),
    max_requests: int = 64,
    max_request_tokens: int = 131072,
    ready: Callable[[Serving], object] = lambda serving: None,
) -> None:
    """Answer OpenAI's API over HTTP until Ctrl-C, or until what `ready` is given is stopped. See docs/server.md."""
    given = [each for each in (model, embedding_model, rerank_model) if each is not None]
    if not given or not all(isinstance(each, Model) for each in given):
        raise RushlightError("serve takes one or more models that rushlight.load has made")
    limits = validate(dict[str, PositiveInt], {"max_requests": max_requests, "max_request_tokens": max_request_tokens})
    origins = validate(list[str], allow_origins, "allow_origins")
    models = by_role(model, embedding_model, rerank_model)
    serve_once_loaded(lambda: models, host, port, api_key, origins, ready=ready, **limits)


def by_role(main: Model | None, embedder: Model | None, reranker: Model | None) -> dict[Role, Model]:
    named: dict[Role, Model | None] = {"embedding": embedder, "rerank": reranker}
    models = {natural_role(main): main} if main else {}
    return models | {role: model for role, model in named.items() if model}


def serve_once_loaded(
    load: Callable[[], Mapping[Role, Model]],
    host: str,
    port: int,
    api_key: str | None,
    allow_origins: Sequence[str],
    max_requests: int,
    max_request_tokens: int,
    ready: Callable[[Serving], object],
) -> None:
    """It listens first, so that a port in use is found before a long load."""
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise RushlightError("the API key cannot be empty, or start or end with a space")
    try:
        from rushlight.server.running import Server, listen
    except ModuleNotFoundError as error:
        raise RushlightError(
            f"the server needs {error.name}: run pip install '.[serve]' in Rushlight's checkout"
        ) from None
    from rushlight.server.guards import Rules, is_loopback
    from rushlight.server.service import Service

    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        origins = [origin.lower().rstrip("/") for origin in allow_origins]
        rules = Rules(is_loopback(address), api_key, origins, max_requests)
        if not rules.local_only and api_key is None:
            log.warning("warning: anyone who can reach %s can use this server; set --api-key", address)
        service = Service(load(), max_request_tokens)
        _warm_up(service.models)
        server, shown = Server(service, rules), f"[{address}]" if ":" in address else address
        serving = Serving(f"http://{shown}:{port}/v1", tuple(service.names.values()), server.stop)
        server.run_until_stopped(listener, lambda: ready(serving))


def _warm_up(models: Mapping[Role, Model]) -> None:
    """One small job each, so that a model in the wrong role fails now and no client waits for kernels to compile."""
    if "chat" in models:
        models["chat"].generate([0, 0], max_tokens=2)
    if "embedding" in models:
        models["embedding"].embed("")
    if "rerank" in models:
        models["rerank"].rerank("", [""])
