"""The server's throughput and time to first token, with 1, 8 and 32 clients at once.

    python benchmarks/serve.py [--clients 1 8 32] [--tokens 64] [-- OPTIONS FOR rushlight serve]

It starts a server on loopback. Each client streams its chat requests one after another. Every prompt is new but for the
template's opening, and every reply runs to its full length. The figures are medians over the rounds.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple

import numpy as np

PROMPT = "Request {}: write a story about a keeper who tends a lighthouse on a rock, and the night the oil ran out."
SERIALS = itertools.count()


class Reply(NamedTuple):
    first_token_seconds: float
    tokens: int


def ask(port: int, tokens: int) -> Reply:
    serial = next(SERIALS)
    body = {"messages": [{"role": "user", "content": PROMPT.format(serial)}], "max_tokens": tokens, "seed": serial}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        started, first = time.perf_counter(), None
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if first is None and event["choices"] and "role" not in event["choices"][0]["delta"]:
                    first = time.perf_counter() - started
    return Reply(first, event["usage"]["completion_tokens"])


def measure(port: int, clients: int, requests: int, tokens: int) -> tuple[float, float, float]:
    """Output tokens a second, and the median and 95th percentile of the milliseconds to a first token."""
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda _: ask(port, tokens), range(clients * requests)))
    rate = sum(reply.tokens for reply in replies) / (time.perf_counter() - started)
    return rate, *np.percentile([1000 * reply.first_token_seconds for reply in replies], [50, 95])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--requests", type=int, default=3, help="for each client in a round")
    parser.add_argument("--tokens", type=int, default=64, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("serve", nargs="*", help="passed to rushlight serve")
    options = parser.parse_args()

    command = [sys.executable, "-m", "rushlight", "serve", *options.serve, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r":(\d+)/v1$", line):
                    break
            else:
                sys.exit("the server did not start")
            port, sizes = int(found[1]), (options.requests, options.tokens)
            ask(port, 2)
            rounds = [[measure(port, clients, *sizes) for clients in options.clients] for _ in range(options.rounds)]
        finally:
            server.terminate()
    print("clients  output tokens/s  first token, ms: median   p95")
    for clients, runs in zip(options.clients, zip(*rounds, strict=True), strict=True):
        rate, median, slow = map(statistics.median, zip(*runs, strict=True))
        print(f"{clients:7}{rate:17.1f}{median:25.0f}{slow:6.0f}")


if __name__ == "__main__":
    main()
