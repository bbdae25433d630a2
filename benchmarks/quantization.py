"""Size against damage, for Rushlight's files and llama.cpp's. llama.cpp measures both.

    python benchmarks/quantization.py model-F16.gguf --llama-bin llama.cpp/build/bin --work /tmp/quantization \\
        --calibrate wiki.valid.raw --test wiki.test.raw --plot docs/quantization.svg

Prints a Markdown table. The damage is the mean KL divergence from the given model over the first 16 windows of 512
tokens, on the test text and on a text of another kind. Whatever is already in the work folder is not made again.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROWS = (  # tool, type or size, what it learns from
    ("llama.cpp", "Q4_0", ""),
    ("llama.cpp", "Q4_K_M", ""),
    ("llama.cpp", "Q8_0", ""),
    ("llama.cpp", "Q4_0", "imatrix"),
    ("llama.cpp", "IQ4_NL", "imatrix"),
    ("llama.cpp", "Q4_K_M", "imatrix"),
    ("llama.cpp", "Q5_K_M", "imatrix"),
    ("Rushlight", "Q4_K_M", ""),
    ("Rushlight", "IQ4_NL", "imatrix"),
    ("Rushlight", "IQ4_NL", "calibrated"),
    ("Rushlight", "92MB", "calibrated"),
    ("Rushlight", "105.5MB", "calibrated"),
)
COLOURS = {"llama.cpp": "#777777", "Rushlight": "#c2410c"}


def run(*command):
    """The command's output, and the wall and CPU seconds that it took."""
    print(*command, file=sys.stderr)
    before, started = os.times(), time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr, time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4])


def made(path, *command):
    """Runs a command whose last argument is the file that it writes, unless that exists."""
    if not path.exists():
        unfinished = path.with_stem(f"unfinished-{os.getpid()}")
        run(*command, unfinished)
        unfinished.rename(path)
    return path


def measure(options, tool, target, learning):
    def llama(program, model):
        return options.llama_bin / f"llama-{program}", "-m", model, "-c", 512, "-b", 512, "-t", options.threads

    model = options.work / f"{tool}-{target}-{learning or 'plain'}.gguf"
    record = model.with_suffix(".json")
    if record.exists():
        return json.loads(record.read_text())
    flags = ["--calibrate", options.calibrate] if learning == "calibrated" else []
    if learning == "imatrix":
        command = *llama("imatrix", options.model), "-f", options.calibrate, "--chunks", 32, "--no-ppl", "-o"
        flags = ["--imatrix", made(options.work / "imatrix.gguf", *command)]
    if tool == "llama.cpp":
        _, wall, cpu = run(options.llama_bin / "llama-quantize", *flags, options.model, model, target, options.threads)
    else:
        flags += "--size" if target.endswith("MB") else "--type", target, "--force", "-t", options.threads
        _, wall, cpu = run(sys.executable, "-m", "rushlight", "quantize", options.model, model, *flags)
    row = {
        "tool": tool,
        "target": target,
        "learning": learning,
        "bytes": model.stat().st_size,
        "wall": wall,
        "cpu": cpu,
    }
    for name, text in ("test", options.test), ("other", options.other):
        command = *llama("perplexity", options.model), "-f", text, "--chunks", 16, "--kl-divergence-base"
        base = made(options.work / f"{name}.kld", *command)
        command = *llama("perplexity", model), "--kl-divergence", "--kl-divergence-base", base
        attempts = (re.search(r"Mean\s+KLD:\s+(\S+)", run(*command)[0]) for _ in range(3))
        row[name] = float(next(filter(None, attempts))[1])  # on a busy machine it may exit before its log is out
    record.write_text(json.dumps(row))
    return row


def table(rows):
    lines = ["| Tool | Type or size | Learns from text | MB | KL, test text | KL, other text | Wall s | CPU s |"]
    lines.append("|---|---|---|--:|--:|--:|--:|--:|")
    for row in sorted(rows, key=lambda row: (round(row["bytes"] / 2e6), -row["test"])):
        names = f"| {row['tool']} | {row['target']} | {row['learning'] or 'no'} | {row['bytes'] / 1e6:.1f} "
        lines.append(f"{names}| {row['test']:.4f} | {row['other']:.4f} | {row['wall']:.1f} | {row['cpu']:.1f} |")
    return "\n".join(lines)


def plot(rows):
    """An SVG of the files that learnt from text, with KL on a logarithmic scale."""
    rows = [row for row in rows if row["learning"] == {"llama.cpp": "imatrix", "Rushlight": "calibrated"}[row["tool"]]]
    sizes, damages = [row["bytes"] / 1e6 for row in rows], [row["test"] for row in rows]
    left, right, low, high = min(sizes) - 3, max(sizes) + 5, min(damages) / 1.4, max(damages) * 1.4

    def x(size):
        return round(70 + 550 * (size - left) / (right - left), 1)

    def y(damage):
        return round(330 - 300 * math.log(damage / low) / math.log(high / low), 1)

    parts = ['<rect width="640" height="380" fill="white"/>']
    for tick in (digit * 10.0**power for power in range(-4, 1) for digit in (1, 2, 5)):
        if low < tick < high:
            parts.append(f'<path d="M70 {y(tick)}H620" stroke="#e5e5e5"/>')
            parts.append(f'<text x="62" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    step = max(1, round((right - left) / 30)) * 5
    for tick in range(math.ceil(left / step) * step, int(right) + 1, step):
        parts.append(f'<path d="M{x(tick)} 30V330" stroke="#e5e5e5"/>')
        parts.append(f'<text x="{x(tick)}" y="348" text-anchor="middle">{tick}</text>')
    parts.append('<text x="345" y="370" text-anchor="middle">file size in MB</text>')
    parts.append('<text transform="translate(16 180) rotate(-90)" text-anchor="middle">KL divergence</text>')
    for line, (tool, colour) in enumerate(COLOURS.items()):
        own = sorted((row["bytes"] / 1e6, row["test"], row["target"]) for row in rows if row["tool"] == tool)
        best = [point for point in own if not any(other[0] < point[0] + 0.5 and other[1] < point[1] for other in own)]
        path = " ".join(f"{x(size)},{y(damage)}" for size, damage, _ in best)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for size, damage, label in own:
            parts.append(f'<circle cx="{x(size)}" cy="{y(damage)}" r="4" fill="{colour}"/>')
            parts.append(f'<text x="{x(size) + 8}" y="{y(damage) - 5}" fill="{colour}">{label}</text>')
        legend = f"{tool}, {'with an importance matrix' if tool == 'llama.cpp' else 'calibrated'}"
        parts.append(f'<text x="612" y="{50 + 18 * line}" text-anchor="end" fill="{colour}">{legend}</text>')
    start = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 380" font-family="sans-serif" font-size="13">'
    return "\n".join([start, *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file of floats")
    parser.add_argument("--llama-bin", type=Path, required=True, help="has llama-quantize, -imatrix and -perplexity")
    parser.add_argument("--work", type=Path, required=True, help="a folder for about 2 GB of files")
    parser.add_argument("--calibrate", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--other", type=Path, default=argparse.__file__, help="default: Python's argparse.py")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="a pattern for the rows to run, such as 'Rushlight .*MB'")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rows = [measure(options, *row) for row in ROWS if re.search(options.only, " ".join(row))]
    print(table(rows))
    if options.plot:
        options.plot.write_text(plot(rows))


if __name__ == "__main__":
    main()
