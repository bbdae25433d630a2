"""One measurement through llama-cpp-python. It takes `rushlight bench`'s options and prints the same JSON keys."""

import argparse
import json
import random
import time

from llama_cpp import Llama


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    for name in ("threads", "prompt-tokens", "gen-tokens", "depth", "flash"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    model = Llama(
        options.model,
        n_ctx=options.depth + max(options.prompt_tokens, options.gen_tokens) + 8,
        n_threads=options.threads,
        n_threads_batch=options.threads,
        flash_attn=bool(options.flash),
        verbose=False,
    )

    def rate(tokens: int, each: int) -> float | None:
        if not tokens:
            return None
        model.n_tokens = options.depth  # `eval` drops whatever the cache holds past this
        ids = random.choices(range(model.n_vocab()), k=tokens)
        started = time.perf_counter()
        for start in range(0, tokens, each):
            model.eval(ids[start : start + each])
        return tokens / (time.perf_counter() - started)

    model.eval(random.choices(range(model.n_vocab()), k=options.depth + 4))
    prompt, generation = rate(options.prompt_tokens, options.prompt_tokens), rate(options.gen_tokens, 1)
    print(json.dumps({"prompt_tokens_per_s": prompt, "gen_tokens_per_s": generation}))


if __name__ == "__main__":
    main()
