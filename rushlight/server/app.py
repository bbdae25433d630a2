"""The routes."""

from collections.abc import Callable, Iterator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rushlight.api.model import Model
from rushlight.server import chat, completions, requests, vectors
from rushlight.server.answers import Answer, Caller
from rushlight.server.errors import Refusal
from rushlight.server.guards import Guard, Rules, read_body
from rushlight.server.service import Service

Route = Callable[[Service, Any, Caller], Iterator[Any]]

POSTS: dict[str, tuple[type[requests.Body], Route]] = {
    "/v1/chat/completions": (requests.ChatRequest, chat.chat),
    "/v1/completions": (requests.CompletionRequest, completions.complete),
    "/v1/embeddings": (requests.EmbeddingRequest, vectors.embed),
    "/v1/rerank": (requests.RerankRequest, vectors.rerank),
    "/tokenize": (requests.TokenizeRequest, vectors.tokenize),
}


def create_app(service: Service, rules: Rules, callers: set[Caller]) -> FastAPI:
    """`callers` is kept up to date with the requests that are being worked on."""
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry={"exclude": lambda scope: True})
    app.add_middleware(Guard, rules)
    if rules.origins:  # outside the guard, since a browser's preflight carries no key
        app.add_middleware(CORSMiddleware, allow_origins=list(rules.origins), allow_methods=["*"], allow_headers=["*"])

    async def post(request: Request) -> Response:
        (kind, route), body = POSTS[request.scope["path"]], await read_body(request)
        return Answer(lambda caller: route(service, kind.parse(body), caller), callers)

    for path in POSTS:
        app.post(path)(post)

    def card(model: Model) -> dict[str, Any]:
        return {"id": service.names[model], "object": "model", "created": service.started, "owned_by": "rushlight"}

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card(model) for model in service.names]}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        if service.names[model := service.pick(None, name)] != name:
            raise Refusal(404, f"the model {name!r} is not served here", param="model", code="model_not_found")
        return card(model)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return Refusal(error.status_code, f"there is no route {request.method} {request.scope['path']}").response()

    @app.exception_handler(ClientDisconnect)
    async def left_early(request: Request, error: ClientDisconnect) -> Response:
        return Refusal(400, "the body was cut short").response()

    return app
