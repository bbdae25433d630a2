"""Texts as vectors, and reranking."""
