"""From any model that loads to a smaller file, in one step."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from rushlight.api.loading import Name, open_model
from rushlight.api.quantizing import model_files
from rushlight.api.quantizing.calibration_text import (
    Samples,
    builtin_text,
    default_windows,
    read_calibration_text,
    samples_from,
    widest_row,
)
from rushlight.api.vision import find_projector, open_tower
from rushlight.core.backends import open_backend
from rushlight.core.formats import open_checkpoint, open_projector
from rushlight.core.formats.adapters import merged
from rushlight.core.formats.chatglm_bin_writer import bin_type_id
from rushlight.core.formats.imatrix import read_imatrix
from rushlight.core.machine import require_memory
from rushlight.core.models.families import configure
from rushlight.core.models.spec import ModelSpec
from rushlight.core.quant import budget, warn_of_second_rounding
from rushlight.core.quant.calibrate import Encoder, Progress, calibrated
from rushlight.core.quant.encode import converted
from rushlight.core.quant.layerwise import Layerwise, Sample
from rushlight.core.quant.presets import Plan, main_type, matrices, plan_for, preset_name
from rushlight.core.quant.report import QuantizeReport, report_on
from rushlight.core.quant.spool import Spool
from rushlight.core.quant.workers import Workers
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.core.tensors.tensor import Floats, Tensor, TensorType
from rushlight.errors import RushlightError, log
from rushlight.tokenizers import load_tokenizer

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def quantize(
    model: Name,
    output: Name,
    *,
    type: str | None = None,
    size: int | str | None = None,
    calibrate: Name | None = None,
    imatrix: Name | None = None,
    chunks: int | None = None,
    pure: bool = False,
    lora: Name | None = None,
    encoding: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> QuantizeReport:
    """Write `model` as a GGUF file, or as chatglm.cpp's format if `output` ends in .bin.

    Give a `type` such as "Q4_K_M" (the default), or a `size` such as "92MB" to fill with a type for each tensor.
    `calibrate` is a text file on which to lessen the damage. docs/quantizing.md has the rest.
    """
    path, workers = Path(output), Workers(threads)
    as_bin = path.suffix.lower() == ".bin"
    if size is not None and (type is not None or pure or as_bin):
        raise RushlightError("a size chooses a type for each tensor, so it goes with neither one type nor a .bin file")
    if calibrate is not None and imatrix is not None:
        raise RushlightError("calibration measures all that an importance matrix holds; give one or the other")
    if chunks is not None and (chunks < 1 or (calibrate is None and size is None)):
        raise RushlightError("chunks is the number of windows to calibrate on, so it needs a text and to be at least 1")
    preset = preset_name(type or ("Q4_0" if as_bin else "Q4_K_M")) if size is None else None
    limit = None if size is None else parse_size(size)
    extra_inputs = [Path(each) for each in (calibrate, imatrix) if each is not None]
    model_files.check_destination(path, extra_inputs, force=True)  # before a download

    opened = open_model(model, lora)
    model_files.check_destination(path, opened.files, force or dry_run)
    spec, source = configure(opened), merged(opened)
    beside, projector = path.with_name(f"mmproj-{path.name}"), None if as_bin else _projector(opened, spec, path)
    if projector:
        model_files.check_destination(beside, projector.files, force or dry_run)
    job = _Job(source, spec, path, workers, progress)
    if as_bin:
        bin_type_id(source, spec, main_type(str(preset)))
    layout = model_files.bin_format(source, spec) if as_bin else model_files.gguf_format(source, spec, preset)
    importance = {} if imatrix is None else read_imatrix(Path(imatrix), source.tensors)
    warn_of_second_rounding(opened)
    samples = None
    if calibrate is not None or size is not None:
        samples = job.read_samples(calibrate, encoding, chunks)

    plan = plan_for(source.tensors, spec, preset or "F16", pure=pure or as_bin)
    needed = model_files.size_of(layout(job.rounded(plan, {})))
    if not dry_run:  # calibrated tensors are on the disk twice for a while
        model_files.make_room(path, min(needed, limit or needed) * (2 if samples else 1))
    if samples and limit is not None:
        plan = job.plan_to_fit(limit, needed, samples)
    tensors = job.rounded(plan, importance)
    if dry_run:
        return report_on(model_files.size_of(layout(tensors)), tensors, plan.fallbacks, None)

    with job.encoder() as encoder:
        if samples and imatrix is None:
            types = {name: plan.types[name] for name in matrices(source.tensors)}
            tensors = calibrated(job.layerwise(samples.learning), encoder, types)
        model_files.write_contents(path, layout(tensors), lambda done, total: progress("writing", done, total))
    if projector:
        model_files.write_contents(beside, model_files.projector_contents(projector), lambda done, total: None)
        log.warning("the vision tower is in %s", beside)
    written = open_checkpoint(path).tensors
    report = report_on(path.stat().st_size, written, plan.fallbacks, source.tensors)
    if samples:
        progress("judging on held-out text", 0, 1)
        judge = job.layerwise(samples.held_out)
        divergence = judge.divergence(source.tensors, written)
        return replace(report, kl=divergence) if spec.predicts else replace(report, cosine_distance=divergence)
    return report


def _projector(model: Checkpoint, spec: ModelSpec, output: Path) -> Checkpoint | None:
    """The model's vision tower, unless it is already a file beside the output."""
    found = find_projector(model.files, spec)
    if found is None or (found.is_file() and found.parent.samefile(output.parent)) or not open_tower(found, spec):
        return None
    return open_projector(found)


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d*)?|\.\d+)\s*([kmg]i?|)b?\s*", str(size).lower())
    if not found:
        raise RushlightError(f"cannot read the size {size!r}: write it like 92MB or 4.5GB")
    return round(float(found[1]) * UNITS[found[2]])


class _Job:
    def __init__(self, source: Checkpoint, spec: ModelSpec, path: Path, workers: Workers, progress: Progress) -> None:
        self.source, self.spec, self.path, self.workers, self.progress = source, spec, path, workers, progress

    def rounded(self, plan: Plan, importance: Mapping[str, Floats]) -> dict[str, Tensor]:
        """Each weight on its own, when it is read. With an importance matrix, what it lacks is searched too."""
        tensors = {}
        for name, tensor in self.source.tensors.items():
            even = np.ones((1, tensor.columns), np.float32) if importance else None
            tensors[name] = converted(name, tensor, plan.types[name], self.workers, importance.get(name, even))
        return tensors

    def read_samples(self, path: Name | None, encoding: str | None, chunks: int | None) -> Samples:
        if path is None:
            log.warning(
                "no text was given to --calibrate, so the Python manual is used; text like your own does better"
            )
        if "prefix_kv.weight" in self.source.tensors:
            log.warning("the P-Tuning prefix is carried into the file, but the calibration runs without it")
        text = builtin_text() if path is None else read_calibration_text(Path(path), encoding)
        spec, tokenizer = self.spec, load_tokenizer(self.source.metadata)
        samples = samples_from(text, tokenizer, spec, chunks or default_windows(spec))
        tokens = sum(map(len, samples.learning.windows))
        require_memory(8 * tokens * (2 * widest_row(spec) + 4 * spec.hidden), f"calibrating on {tokens:,} tokens")
        return samples

    def layerwise(self, sample: Sample) -> Layerwise:
        return Layerwise(open_backend("native", self.workers.threads), self.spec, sample)

    @contextmanager
    def encoder(self) -> Iterator[Encoder]:
        try:
            with tempfile.TemporaryFile(dir=self.path.parent) as file:
                yield Encoder(self.source.tensors, self.workers, Spool(file), self.progress)
        except OSError as error:
            raise RushlightError(f"cannot write {self.path}: {error.strerror or error}") from None

    def plan_to_fit(self, limit: int, size_as_halves: int, samples: Samples) -> Plan:
        tensors = self.source.tensors
        fixed = size_as_halves - sum(budget.choices(tensors[name])[TensorType.F16] for name in matrices(tensors))
        if limit < (least := fixed + budget.least_bytes(tensors)):
            raise RushlightError(f"the smallest file for this model is {-(-least // 10**4) / 100:,.2f}MB")
        with self.encoder() as encoder:
            divergences = budget.measured_divergences(
                self.layerwise(samples.trial), self.layerwise(samples.probing), encoder
            )
        chosen = budget.best_types(tensors, divergences, limit - fixed)
        return Plan({name: tensor.type for name, tensor in tensors.items()} | chosen)
