"""Rushlight and llama.cpp in turn, on the same files and threads: medians and ratios.

    pip install llama-cpp-python        # compiles llama.cpp for this processor
    python benchmarks/speed.py          # SmolLM2 at Q4_0 and Q8_0
    python benchmarks/speed.py all --llama-bin DIR --llama-avx2-bin DIR

llama.cpp's own llama-bench is a little faster than its Python binding, so published figures use --llama-bin.
Either way llama.cpp runs with flash attention on and off, and the better median counts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bandwidth import read_bandwidth
from synthetic import SHAPES, write_synthetic

import rushlight
from rushlight.api.loading import STARTER, open_model
from rushlight.core.machine import default_threads
from rushlight.core.models.families import configure
from rushlight.core.tensors.tensor import TensorType
from rushlight.files import cache_folder

Rates = tuple[float | None, float | None]  # tokens a second: prompt, generation


@dataclass(frozen=True)
class Case:
    title: str
    file: str  # shape-TYPE
    prompt_tokens: int = 512
    gen_tokens: int = 128
    depth: int = 0
    sequences: int = 1
    busy_core: bool = False
    avx2: bool = False


CASES = {
    **{f"smol-{kind}": Case(f"SmolLM2 {kind}", f"smol-{kind}") for kind in ("Q4_0", "Q8_0", "Q4_K_M", "F16", "BF16")},
    **{f"1b-{kind}": Case(f"1B shape {kind}", f"1b-{kind}", 512, 48) for kind in ("Q4_0", "Q4_K", "Q8_0")},
    "6b-Q4_0": Case("6B shape Q4_0", "6b-Q4_0", 128, 16),
    "depth": Case("SmolLM2 Q4_0 at depth 4096", "smol-Q4_0", 512, 64, depth=4096),
    "busy": Case("SmolLM2 Q4_0, one core busy", "smol-Q4_0", 0, 64, busy_core=True),
    "batch": Case("1B shape Q4_0, 16 sequences", "1b-Q4_0", 0, 24, sequences=16),
    "avx2": Case("1B shape Q4_0, held to AVX2", "1b-Q4_0", 512, 48, avx2=True),
}


def model_file(folder: Path, name: str) -> Path:
    path, (shape, kind) = folder / f"{name}.gguf", name.split("-")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if shape in SHAPES:
            write_synthetic(path, model_file(folder, "smol-Q4_0"), shape, TensorType[kind])
        else:
            rushlight.quantize(STARTER, path, type=kind)
    return path


def output_of(*command: object, environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | (environment or {}))
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def bench_options(case: Case, path: Path, threads: int) -> list[object]:
    sizes = ["--prompt-tokens", case.prompt_tokens, "--gen-tokens", case.gen_tokens, "--depth", case.depth]
    return ["--model", path, "--threads", threads, *sizes]


def rates_in(text: str) -> Rates:
    result = json.loads(text)
    return result["prompt_tokens_per_s"], result["gen_tokens_per_s"]


def run_rushlight(case: Case, path: Path, threads: int) -> Rates:
    options = *bench_options(case, path, threads), "--sequences", case.sequences, "--repeats", 1, "--json"
    environment = {"RUSHLIGHT_ISA": "avx2"} if case.avx2 else {}
    return rates_in(output_of(sys.executable, "-m", "rushlight", "bench", *options, environment=environment))


def run_llama(case: Case, path: Path, flash: bool, options: argparse.Namespace) -> Rates:
    programs = options.llama_avx2_bin if case.avx2 else options.llama_bin
    if programs is None:
        script = Path(__file__).with_name("llama_peer.py")
        arguments = *bench_options(case, path, options.threads), "--flash", int(flash)
        return rates_in(output_of(options.peer_python, script, *arguments))
    common = "-m", path, "-t", options.threads, "-fa", "on" if flash else "off"
    if case.sequences > 1:
        sizes = "-c", 4096, "-npp", 1, "-ntg", case.gen_tokens, "-npl", case.sequences, "-tb", options.threads
        lines = output_of(programs / "llama-batched-bench", *common, *sizes, "--output-format", "jsonl").splitlines()
        return None, next(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))
    sizes = "-p", case.prompt_tokens, "-n", case.gen_tokens, "-d", case.depth, "-r", 1
    tests = json.loads(output_of(programs / "llama-bench", *common, *sizes, "-o", "json"))
    prompt, generation = (next((test["avg_ts"] for test in tests if test[key]), None) for key in ("n_prompt", "n_gen"))
    return prompt, generation


@contextmanager
def other_process(busy: bool) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if busy else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def bytes_per_step(case: Case, path: Path) -> int:
    """The weights and the cache that one step of generation has to read."""
    checkpoint = open_model(path)
    tensors, layout = dict(checkpoint.tensors), configure(checkpoint).inventory(checkpoint.tensors).layout
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]
    slots = case.sequences * (case.depth + case.gen_tokens // 2)
    cache = slots * sum(layout.token_bytes.values()) + case.sequences * 4 * layout.floats
    return cache + sum(tensor.nbytes for tensor in tensors.values())


def compare(case: Case, options: argparse.Namespace) -> str:
    path, runs, bandwidths = model_file(options.models, case.file), [], []
    for _ in range(options.rounds):
        bandwidths.append(read_bandwidth(options.threads))
        with other_process(case.busy_core):
            peers = [run_llama(case, path, flash, options) for flash in (False, True)]
            runs.append([run_rushlight(case, path, options.threads), *peers])
        print(case.title, runs[-1], f"{bandwidths[-1] / 1e9:.1f} GB/s", file=sys.stderr)
    cells = [case.title]
    for phase in (0, 1):
        if runs[0][0][phase] is None:
            cells += ["", ""]
            continue
        ours, *theirs = (statistics.median(run[engine][phase] for run in runs) for engine in range(3))
        digits = int(max(theirs) < 100)
        cells += [f"{ours:.{digits}f} / {max(theirs):.{digits}f}", f"{ours / max(theirs):.2f}x"]
    bandwidth = statistics.median(bandwidths)
    share = ours / case.sequences * bytes_per_step(case, path) / bandwidth
    return f"| {' | '.join(cells)} | {share:.0%} of {bandwidth / 1e9:.0f} GB/s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["smol-Q4_0", "smol-Q8_0"], help=f"all, or of: {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--models", type=Path, default=cache_folder() / "benchmarks", help="missing files are made here"
    )
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has llama-cpp-python")
    parser.add_argument("--llama-bin", type=Path, help="a folder with llama-bench and llama-batched-bench")
    parser.add_argument("--llama-avx2-bin", type=Path, help="the same, compiled for AVX2 only")
    options = parser.parse_args()
    names = list(CASES) if options.cases == ["all"] else options.cases
    for name in names:
        if name not in CASES:
            parser.error(f"there is no case {name}")
        if (CASES[name].avx2 and not options.llama_avx2_bin) or (CASES[name].sequences > 1 and not options.llama_bin):
            parser.error(f"the case {name} needs llama.cpp's own programs")
    print("| Work | Prompt, tokens/s | Ratio | Generation, tokens/s | Ratio | Share of read bandwidth |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        print(compare(CASES[name], options), flush=True)


if __name__ == "__main__":
    main()
