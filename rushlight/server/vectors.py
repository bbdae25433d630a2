"""/v1/embeddings, /v1/rerank and /tokenize: the routes that read text and write none."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any

from rushlight.api.embedding.embedder import Input, numbered
from rushlight.api.embedding.reranking import Reranker, best_first
from rushlight.api.model import Model
from rushlight.server.answers import Caller
from rushlight.server.requests import EmbeddingRequest, RerankRequest, TokenizeRequest
from rushlight.server.service import Service


def embed(service: Service, request: EmbeddingRequest, caller: Caller) -> Iterator[dict[str, Any]]:
    model = service.pick("embedding", request.model)
    settings = request.model_dump(include={"dimensions", "truncate", "prompt_name", "normalize"})
    results = model.embed_each(caller.attending(request.input), **settings)
    _require_size(service, model, request.input, "input")
    data, tokens = [], 0
    for index, result in enumerate(numbered(results, "input")):
        packed = request.encoding_format == "base64"
        vector = base64.b64encode(result.vector.astype("<f4").tobytes()).decode() if packed else result.vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": vector, "truncated": result.cut_tokens > 0})
        tokens += result.tokens
    yield {"object": "list", "model": service.names[model], "data": data, "usage": _usage(tokens)}


def rerank(service: Service, request: RerankRequest, caller: Caller) -> Iterator[dict[str, Any]]:
    """In the shape that Jina's API, Cohere's and llama.cpp's share."""
    model = service.pick("rerank", request.model)
    reranker = Reranker(model.runtime, request.query, request.truncate)
    _require_size(service, model, request.documents, "documents", besides=len(reranker.query))
    scored = list(numbered(reranker(caller.attending(request.documents)), "document"))
    results = [
        {"index": ranked.index, "relevance_score": ranked.score, "truncated": ranked.cut_tokens > 0}
        | ({"document": {"text": ranked.text}} if request.return_documents else {})
        for ranked in best_first(scored, request.top_n, lambda ranked: ranked.score)
    ]
    usage = _usage(sum(ranked.tokens for ranked in scored))
    yield {"object": "list", "model": service.names[model], "results": results, "usage": usage}


def tokenize(service: Service, request: TokenizeRequest, caller: Caller) -> Iterator[dict[str, Any]]:
    model = service.pick(None, request.model)
    ids = model.tokenize(request.content, special=request.add_special, controls=request.controls)
    yield {"model": service.names[model], "tokens": ids, "count": len(ids)}


def _require_size(service: Service, model: Model, inputs: Iterable[Input], param: str, besides: int = 0) -> None:
    """Before the model reads any of them. `besides` are tokens that it reads with each one."""
    total = 0
    for each in inputs:
        total += besides + len(model.tokenize(each) if isinstance(each, str) else each)
        service.require_tokens(total, param)


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
