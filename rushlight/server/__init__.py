"""The HTTP APIs of OpenAI, Anthropic and ollama over the Python API. It needs the `serve` extra.

A request passes `guards`, is routed by `app` and checked against its `Body`. Then `answers` runs its route on a
thread of its own. Each protocol's module only translates: to an `exchange.Ask`, and from that exchange's events.
"""
