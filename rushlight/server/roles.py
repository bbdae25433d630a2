"""What a served model is for."""

from typing import Literal

from rushlight.api.embedding.embedder import is_reranker, stated_pooling
from rushlight.api.model import Model

Role = Literal["chat", "embedding", "rerank"]


def natural_role(model: Model) -> Role:
    if is_reranker(model.runtime):
        return "rerank"
    return "chat" if model.config.predicts and not stated_pooling(model.runtime) else "embedding"
