"""What surrounds the forward pass: start-up, memory, sampling, batching and speculation.

    python benchmarks/costs.py [PART]...

The parts are startup, memory, sampling, batch, speculation, drafts, serial and search. `startup`
needs llama-cpp-python. Every figure is a median of runs taken in turn.
"""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from speed import model_file, output_of

import rushlight
from rushlight.core.layers.inputs import SequenceInput
from rushlight.core.models.draft_head import DRAFTS_BEFORE_COPY
from rushlight.files import cache_folder

RUSHLIGHT = sys.executable, "-m", "rushlight"
PEER_GENERATE = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], verbose=False, n_threads=2, n_threads_batch=2)
print(model.create_chat_completion([{"role": "user", "content": "Hello"}], max_tokens=1))
"""
QUOTED = (
    "A rushlight is made from the pith of a common rush. The stems are cut in summer, when they "
    "are full grown but still green, and are peeled so that only one narrow strip of skin is left "
    "to hold the pith together. After they have dried in the sun, they are drawn through a pan of "
    "warm fat and laid on a piece of bark to set. A good one is about two feet long and burns for "
    "half an hour. It is held at a slant in an iron clip, and somebody has to move it along every "
    "few minutes, which was often a task for the children of the house."
)
REWRITE = (
    f'"{QUOTED}"\n\nRepeat the text above word for word, but write "autumn" in place of "summer".'
)
# Asked this way, a model of this size strays from the text and only borrows phrases.
PARAPHRASE = f'Copy this text, changing "summer" to "autumn" and nothing else.\n\n"{QUOTED}"'
PROSE = [
    "Write a story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Describe a walk by a river.",
]


def in_turn(rounds: int, *measures: Callable[[], float]) -> list[float]:
    runs = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def startup(options: argparse.Namespace) -> None:
    compileall.compile_dir(Path(rushlight.__file__).parent, quiet=1)  # as installing it does
    for name in ("smol-Q4_0", "qwen3.5-4b", "gemma-4-e2b"):
        path = model_file(options.models, name, options.llama_source)
        command = *RUSHLIGHT, "generate", "-m", path, "-n", 1, "-t", 2, "Hello"
        with tempfile.TemporaryDirectory() as empty:
            first = seconds(lambda c=command: output_of(*c, environment={"RUSHLIGHT_CACHE": empty}))
        ours, theirs = in_turn(
            7 if "smol" in name else 3,
            lambda c=command: seconds(lambda: output_of(*c)),
            lambda p=path: seconds(lambda: output_of(options.peer_python, "-c", PEER_GENERATE, p)),
        )
        print(
            f"start-up, {name}: {ours:.2f} s against {theirs:.2f} s, {ours / theirs:.2f}x; "
            f"first run {first:.1f} s"
        )


def memory(options: argparse.Namespace) -> None:
    for name in ("smol-Q4_0", "1b-IQ2_XS", "qwen3.5-4b", "gemma-4-e2b"):
        path = model_file(options.models, name, options.llama_source)
        resident = 0
        private = 0
        command = [*RUSHLIGHT, "generate", "-m", str(path), "-n", "4", "--raw", " the" * 128]
        process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while process.poll() is None:
            now = process.memory_info()
            resident, private = (
                max(resident, now.rss),
                max(private, now.rss - getattr(now, "shared", 0)),
            )
            time.sleep(0.01)
        sizes = f"{resident / 1e6:.0f} MB at peak, {private / 1e6:.0f} MB private"
        print(f"memory, {name}: {sizes}, for a file of {path.stat().st_size / 1e6:.0f} MB")


def drafts(options: argparse.Namespace) -> None:
    """Time a pass with two drafts, and the making of one. Random weights accept none."""
    time_drafts(options, "smol17-Q4_K_M", drafter=None)
    time_drafts(options, "qwen3.5-4b", drafter="qwen3.5-4b-drafter")
    time_drafts(options, "gemma-4-e2b", drafter="gemma-4-e2b-drafter")


def time_drafts(options: argparse.Namespace, name: str, drafter: str | None) -> None:
    path = model_file(options.models, name, options.llama_source)
    draft_path = drafter and model_file(options.models, drafter, options.llama_source)
    model = rushlight.load(path, draft=draft_path).engine.model
    state = model.new_state()
    model.logits([SequenceInput(state, [1])])
    state.commit(1)

    def check(rows: int) -> float:
        sequence = SequenceInput(state, [1] * (1 + rows), outputs=rows, drafts=rows - 1)
        taken = seconds(lambda: model.logits([sequence]))
        state.rollback()
        return taken

    for stage in "mapped", "copied":
        one, three = in_turn(9, lambda: check(1), lambda: check(3))
        print(f"drafts, {name}, {stage}: one row {one * 1e3:.1f} ms, three {three / one:.2f}x")
        model.ops.loader.is_hurried = True
    predictor = model.predictor
    if predictor is None:
        return

    def draft() -> float:
        sequence = SequenceInput(state, [1, 1])
        return seconds(lambda: predictor.head(predictor.predict(sequence, [])))

    for stage, rounds in ("at first", 9), ("later", 3 * DRAFTS_BEFORE_COPY):
        (taken,) = in_turn(rounds, draft)
        print(f"drafts, {name}: making one takes {taken / one:.3f} of a step {stage}")


def serial(options: argparse.Namespace) -> None:
    """With one row, the steps that work on rows have one item, and so one thread."""
    model = rushlight.load(model_file(options.models, "6b-Q4_0"), speculate=False)
    speed = model.benchmark(prompt_tokens=0, gen_tokens=8, repeats=2, profile=True).decode
    steps = speed.milliseconds_per_token
    alone = sum(ms for label, ms in steps.items() if not label.startswith(("matmul", "attention")))
    print(
        f"serial, 6b: {alone:.2f} of {sum(steps.values()):.0f} ms, "
        f"{speed.dispatches_per_token:.0f} barriers a token"
    )


def search(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (notes := Path(folder, "notes")).mkdir()
        (notes / "rushes.txt").write_text(QUOTED)
        output_of(*RUSHLIGHT, "embed", "-f", notes, "-o", index := Path(folder, "index.jsonl"))
        index.write_bytes(index.read_bytes() * 100_000)
        (took,) = in_turn(
            5, lambda: seconds(lambda: output_of(*RUSHLIGHT, "search", "lamps", "--index", index))
        )
        print(f"search, 100,000 passages: {took:.2f} s")


def sampling(options: argparse.Namespace) -> None:
    model = rushlight.load(model_file(options.models, "smol-Q4_0"), speculate=False)
    ops, spent = model.engine.model.ops, []
    sample = ops.sample

    def timed(*arguments):
        started = time.perf_counter()
        result = sample(*arguments)
        spent.append(time.perf_counter() - started)
        return result

    ops.sample = timed
    for settings in ({"temp": 0}, {}, {"repeat_penalty": 1.1, "min_p": 0.05}, {"top_k": 0}):
        model.generate(PROSE[0], max_tokens=2, **settings)
        spent.clear()
        token = (
            1
            / model.generate(
                PROSE[0], max_tokens=200, seed=0, **settings
            ).timings.output_tokens_per_s
        )
        cost = statistics.median(spent)
        print(
            f"sampling, {settings or 'defaults'}: {cost * 1e6:.0f} us, "
            f"{cost / token:.1%} of a token"
        )


def batch(options: argparse.Namespace) -> None:
    model = rushlight.load(model_file(options.models, "smol-Q4_0"))
    prompts = [f"{PROSE[n % 3]} Use {n + 100} words." for n in range(16)]
    settings, results = {"max_tokens": 96, "ignore_eos": True, "seed": 0}, set()

    def run(replies: Callable[[], object]) -> float:
        model.engine.forget()
        return seconds(lambda: results.add(tuple(reply.text for reply in replies())))

    alone, together = in_turn(
        3,
        lambda: run(lambda: [model.generate(prompt, **settings) for prompt in prompts]),
        lambda: run(lambda: model.batch(prompts, **settings)),
    )
    assert len(results) == 1
    print(
        f"batch of 16: {16 * 96 / together:.0f} tokens/s against {16 * 96 / alone:.0f}, "
        f"{alone / together:.2f}x"
    )


def speculation(options: argparse.Namespace) -> None:
    path = model_file(options.models, "smol-Q8_0")
    models = [rushlight.load(path, speculate=speculate) for speculate in (True, False)]
    tasks = {
        "rewriting": ([REWRITE], {"temp": 0}),
        "paraphrase": ([PARAPHRASE], {"temp": 0}),
        "free prose": (PROSE, {"seed": 0}),
    }
    for title, (prompts, settings) in tasks.items():
        texts = set()

        def writing_time(model, prompts=prompts, settings=settings, texts=texts):
            replies = [model.generate(prompt, max_tokens=160, **settings) for prompt in prompts]
            texts.add(tuple(reply.text for reply in replies))
            return sum(reply.timings.output_seconds for reply in replies)

        on, off = in_turn(7, lambda: writing_time(models[0]), lambda: writing_time(models[1]))
        assert len(texts) == 1
        print(f"speculation, {title}: {off / on:.2f}x")


def main() -> None:
    parts = {
        part.__name__: part
        for part in (startup, memory, sampling, batch, speculation, drafts, serial, search)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument(
        "--models",
        type=Path,
        default=cache_folder() / "benchmarks",
        help="missing files are made here",
    )
    parser.add_argument(
        "--peer-python", default=sys.executable, help="an interpreter that has llama-cpp-python"
    )
    parser.add_argument("--llama-source", type=Path, help="for the replicas' vocabularies")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
