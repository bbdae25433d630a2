"""OpenAI's HTTP API over loaded models. It needs the `serve` extra.

A request passes `guards`, is routed by `app` and checked against `requests`. Then `answers` runs its route's function
(`chat`, `completions` or `vectors`) on a thread of its own. These are plain generators over the Python API.
"""
