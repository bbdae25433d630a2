"""`rushlight quantize`."""

import math
import signal
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rushlight.cli import output
from rushlight.cli.inputs import at_most_one
from rushlight.cli.options import Encoding, Json, ModelOptions, Verbose, option

if TYPE_CHECKING:
    from rushlight.core.quant.report import QuantizeReport, TensorReport

BARS = " ▁▂▃▄▅▆▇█"
TYPES = "F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M (the default), Q4_K_S, Q4_1, Q4_0, IQ4_NL, "
TYPES += "IQ4_XS, Q3_K_L, Q3_K_M, Q3_K_S, Q2_K or Q2_K_S."


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="Any file, folder or hub id that --model takes.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A .gguf file, or a .bin file for chatglm.cpp.")],
    type: Annotated[str | None, option("--type", metavar="TYPE", help=TYPES)] = None,
    size: Annotated[
        str | None,
        option("--size", metavar="SIZE", help="Fill this size, such as 92MB, with the best type for each tensor."),
    ] = None,
    calibrate: Annotated[
        Path | None, option(metavar="FILE", help="Lessen the damage on this text, and report what is left.")
    ] = None,
    chunks: Annotated[
        int | None,
        option(metavar="N", help="Calibrate on N windows of 512 tokens. Default: 32, fewer for a large model."),
    ] = None,
    imatrix: Annotated[Path | None, option(metavar="FILE", help="Use an importance matrix from llama.cpp.")] = None,
    pure: Annotated[bool, option("--pure", help="Give every matrix the same type, the output head too.")] = False,
    lora: Annotated[Path | None, option(metavar="PATH", help="A LoRA or P-Tuning adapter to build in.")] = None,
    dry_run: Annotated[bool, option("--dry-run", help="Show the plan and write nothing.")] = False,
    force: Annotated[bool, option("--force", help="Replace OUT if it exists.")] = False,
    threads: Annotated[
        int | None, option("--threads", "-t", metavar="N", help="Default: one for each core that may be used.")
    ] = None,
    encoding: Encoding = None,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a smaller copy of a model.

      rushlight quantize HuggingFaceTB/SmolLM2-135M-Instruct small.gguf --type Q4_K_M
      rushlight quantize model-folder small.gguf --size 92MB --calibrate sample.txt
      rushlight quantize chatglm3-folder chatglm3.bin --type Q4_0

    Prints each kind of tensor's type, size and error. With --verbose it lists every tensor.
    """
    at_most_one({"--type": type, "--size": size})
    at_most_one({"--calibrate": calibrate, "--imatrix": imatrix})
    ModelOptions(threads=threads, verbose=verbose)  # limits the libraries' own threads
    for name in ("SIGTERM", "SIGHUP"):  # as Ctrl-C does, these unwind and so remove an unfinished file
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)

    from rushlight.api.quantizing.quantize import quantize

    with output.progress("starting", counts=False) as advance:
        report = quantize(
            *(model, out),
            type=type,
            size=size,
            calibrate=calibrate,
            imatrix=imatrix,
            chunks=chunks,
            pure=pure,
            lora=lora,
            encoding=encoding,
            dry_run=dry_run,
            force=force,
            threads=threads or None,
            progress=lambda stage, done, total: advance(done, total, stage),
        )
    if json:
        output.write_json({key: value for key, value in asdict(report).items() if value is not None})
    else:
        verb = "would write" if dry_run else "wrote"
        summary = f"{verb} {out}: {report.bytes / 1e6:,.1f} MB, {report.bits_per_weight:.2f} bits per weight"
        output.write_line("\n".join([*_table(report, verbose), *_notes(report), "", summary]))


def _table(report: "QuantizeReport", each_tensor: bool) -> list[str]:
    from rushlight.core.quant.presets import role

    kinds: dict[tuple[str, str], list[TensorReport]] = defaultdict(list)
    for tensor in report.tensors:
        kind = tensor.name if each_tensor else role(tensor.name) if len(tensor.shape) > 1 else "vectors"
        kinds[kind, tensor.type].append(tensor)
    width = max(len(kind) for kind, _ in kinds)
    lines = [f"{'tensor':{width}}  type    count         MB   error"]
    for (kind, type), tensors in kinds.items() if each_tensor else sorted(kinds.items()):
        errors = [tensor.error**2 for tensor in tensors if tensor.error is not None]
        error = f"{math.sqrt(sum(errors) / len(errors)):8.2%}" if errors else ""
        wanted = sorted({tensor.fallback_from for tensor in tensors if tensor.fallback_from})
        fallback = f"  in place of {' or '.join(wanted)}" if wanted else ""
        size = sum(tensor.bytes for tensor in tensors) / 1e6
        lines.append(f"{kind:{width}}  {type:6} {len(tensors):6} {size:10,.2f}{error:8}{fallback}".rstrip())
    return lines


def _notes(report: "QuantizeReport") -> list[str]:
    lines = []
    fallbacks = Counter(
        (each.shape[-1], each.fallback_from, each.type) for each in report.tensors if each.fallback_from
    )
    for (columns, wanted, type), count in fallbacks.items():
        lines.append(f"fallback: rows of {columns} do not fit the blocks of {wanted}, so {count} tensors are {type}")
    for type, shares in sorted(report.code_use.items()):
        step = max(1, len(shares) // 32)
        bins = [sum(shares[at : at + step]) for at in range(0, len(shares), step)]
        bars = "".join(BARS[math.ceil(share / max(bins) * (len(BARS) - 1))] for share in bins)
        lines.append(f"codes used, {type:6} |{bars}|")
    if report.kl is not None:
        lines.append(f"KL divergence from the source, on held-out text: {report.kl:.4f}")
    if report.cosine_distance is not None:
        lines.append(f"cosine distance from the source's token vectors, on held-out text: {report.cosine_distance:.5f}")
    return ["", *lines] if lines else []
