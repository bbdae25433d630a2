"""The steps of one run of `quantize`: plan, calibrate, write and judge."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from rushlight.api.load_options import refuse_mismatches
from rushlight.api.quantizing import model_files, notices
from rushlight.api.quantizing.calibration import Calibration, digest
from rushlight.api.quantizing.calibration_text import default_windows, read_calibration_text
from rushlight.api.quantizing.duration import Work, expected_seconds
from rushlight.api.quantizing.model_files import Contents
from rushlight.api.quantizing.request import AUTO, Request, Target, as_list, parse_size
from rushlight.api.resolving import ResolvedModel, stamps
from rushlight.api.vision import find_projector, open_tower
from rushlight.core.formats import open_checkpoint, open_projector
from rushlight.core.formats.adapters import merged
from rushlight.core.formats.chatglm_bin_writer import bin_type_id
from rushlight.core.formats.gguf_writer import gguf_contents
from rushlight.core.formats.imatrix import read_imatrix
from rushlight.core.models.families import configure
from rushlight.core.quant import budget, warn_of_second_rounding
from rushlight.core.quant.calibrate import RareExperts
from rushlight.core.quant.encode import converted
from rushlight.core.quant.presets import PRESETS, Plan, matrices, plan_for
from rushlight.core.quant.report import QuantizeReport, report_on
from rushlight.core.quant.workers import Progress, Workers
from rushlight.core.quant.workspace import (
    Workspace,
    scratch_workspace,
    workspace_for,
    written_recipe,
)
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.core.tensors.tensor import Floats, Tensor, TensorType
from rushlight.errors import RushlightError, log

MAX_PARTS = 200
WORKSPACE_VERSION = 4


@dataclass
class _Draft:
    """A target, and what has been worked out for it so far."""

    target: Target
    plan: Plan
    tensors: Mapping[str, Tensor]  # those of the output; most are encoded only when they are read
    files: dict[Path, Contents] = field(default_factory=dict)  # those tensors, laid out
    disk_bytes: int = 0  # the most that making it takes
    matrix_bytes: int | None = None  # what a size leaves for the matrices
    rare_experts: RareExperts = field(default_factory=dict)


class QuantizeRun:
    """A request and its model. Making one reads the inputs and checks the outputs."""

    def __init__(
        self, request: Request, model: ResolvedModel, workers: Workers, progress: Progress
    ) -> None:
        self.request = request
        self.workers = workers
        self.progress = progress

        opened = model.open()
        self.spec = configure(opened)
        refuse_mismatches(model.name, self.spec.mismatches, allowed=model.options.allow_mismatch)
        self.source = merged(opened)
        self.projector = self._open_projector(model.options.mmproj)

        self.inputs = [*request.inputs, *opened.files]
        outputs = request.outputs
        if self.projector is not None:
            self.inputs += self.projector.files
            outputs = [*outputs, request.projector_path]
        for path in outputs:
            self._check_destination(path)

        self.format = self._choose_format()
        self.importance: dict[str, Floats] = {}
        if request.imatrix is not None:
            self.importance = read_imatrix(request.imatrix, self.source.tensors)
        warn_of_second_rounding(opened)
        notices.warn_of_settings_left_behind(model)
        if not request.as_bin:
            notices.warn_of_llama_cpp(self.source)
        self.texts = self._read_texts()
        self.windows = 0
        if request.learns_from_text:
            self.windows = request.chunks or default_windows(self.spec)

        # All that saved work depends on.
        fingerprint = model.fingerprint(opened, model.source_stamps(opened))
        self.identity = digest(
            WORKSPACE_VERSION, version("rushlight"), fingerprint, self.texts, self.windows
        )

    def execute(self) -> list[QuantizeReport]:
        """Write every file, unless this is a dry run, and return a report for each target."""
        request = self.request
        drafts = [self._plan(target) for target in request.targets]
        if not request.dry_run:
            model_files.make_room(request.output, sum(draft.disk_bytes for draft in drafts))

        with self._open_workspace(len(drafts)) as workspace:
            calibration = self._start_calibration(workspace)
            if calibration is not None:
                self._announce_duration()
                for draft in drafts:
                    self._calibrate(draft, calibration)
            if request.dry_run:
                return [self._report(draft) for draft in drafts]

            reports = []
            for draft in drafts:
                self._write_model(draft, workspace)
                reports.append(self._report(draft))
            self._write_projector(workspace)
            if calibration is None:
                return reports
            self._write_imatrix(calibration, workspace)
            return calibration.judged(reports, [draft.tensors for draft in drafts])

    # The inputs

    def _open_projector(self, named: str | None) -> Checkpoint | None:
        """Return the model's vision tower, unless it is already a file beside the output."""
        if self.request.as_bin:
            return None
        path = Path(named) if named else find_projector(self.source.files, self.spec)
        if path is None or (path.is_file() and path.parent.samefile(self.request.output.parent)):
            return None
        if open_tower(path, self.spec) is None:
            return None
        return open_projector(path)

    def _read_texts(self) -> dict[str, str | None]:
        """Return the calibration texts by name, with None for one that the model is to write."""
        texts: dict[str, str | None] = {}
        for path in self.request.text_files:
            texts[str(path)] = read_calibration_text(path, self.request.encoding)
        if self.request.uses_models_text:
            texts[AUTO] = None
        return texts

    # Planning

    def _choose_format(self) -> model_files.Format:
        request = self.request
        if request.as_bin:
            for target in request.targets:  # this refuses what the format cannot hold
                bin_type_id(self.source, self.spec, PRESETS[target.name])
            return model_files.bin_format(self.source, self.spec)
        max_part_bytes = None if request.split is None else parse_size(request.split)
        return model_files.gguf_format(self.source, self.spec, request.meta, max_part_bytes)

    def _plan(self, target: Target) -> _Draft:
        """Choose a target's types. One with a size has F16 until calibration chooses better."""
        request = self.request
        plan = plan_for(
            self.source.tensors,
            self.spec,
            target.preset or "F16",
            pure=request.pure or request.as_bin,
            informed=target.calibrated or request.imatrix is not None,
        )
        draft = _Draft(target, plan, self._rounded(plan))
        size = model_files.size_of(*self.format(draft.tensors, target.preset))
        if target.max_bytes is None:
            self._lay_out(draft)  # to refuse a bad destination before any long work
        else:
            draft.matrix_bytes = _matrix_bytes(self.source.tensors, target.max_bytes, size)
            size = min(size, target.max_bytes)
        draft.disk_bytes = 2 * size if target.calibrated else size  # the spool is a second copy
        return draft

    def _rounded(self, plan: Plan) -> dict[str, Tensor]:
        """Return tensors in which each weight is rounded on its own, when it is read."""
        tensors = {}
        for name, tensor in self.source.tensors.items():
            importance = self.importance.get(name)
            if importance is None and self.importance:
                # Even importance still has the scales searched for, like those of the others.
                importance = np.ones((1, tensor.columns), np.float32)
            tensors[name] = converted(name, tensor, plan.types[name], self.workers, importance)
        return tensors

    def _lay_out(self, draft: _Draft) -> None:
        """Set out a draft's tensors as files, and check that those may be written."""
        parts = self.format(draft.tensors, draft.target.preset)
        if len(parts) > MAX_PARTS:
            raise RushlightError(
                f"that would be {len(parts)} files; split it into at most {MAX_PARTS}"
            )
        paths = model_files.part_paths(draft.target.path, len(parts))
        for path in paths:
            self._check_destination(path)
        draft.files = dict(zip(paths, parts, strict=True))

    def _check_destination(self, path: Path) -> None:
        request = self.request
        is_ours = written_recipe(request.output, path) is not None
        may_replace = request.force or request.dry_run or is_ours
        model_files.check_destination(path, self.inputs, force=may_replace)

    # Calibrating

    def _open_workspace(self, targets: int) -> AbstractContextManager[Workspace | None]:
        """Return the place for this run's saved work. One file that needs no text has none."""
        request = self.request
        if targets == 1 and not request.learns_from_text and not request.kl:
            return nullcontext()
        if request.dry_run:
            return scratch_workspace(request.output, self.identity)
        return workspace_for(request.output, self.identity, force=request.force)

    def _start_calibration(self, workspace: Workspace | None) -> Calibration | None:
        if workspace is None or not (self.request.learns_from_text or self.request.kl):
            return None
        return Calibration(
            self.source,
            self.spec,
            texts=self.texts,
            windows=self.windows,
            workers=self.workers,
            workspace=workspace,
            progress=self.progress,
        )

    def _announce_duration(self) -> None:
        request = self.request
        calibrated = [target for target in request.targets if target.calibrated]
        work = Work(
            windows=self.windows,
            writes_text=request.uses_models_text and self.spec.predicts,
            probes=bool(request.sizes),
            calibrations=0 if request.dry_run else len(calibrated),
            judged_files=0 if request.dry_run else len(request.targets),
        )
        minutes = round(expected_seconds(work, self.source.tensors, self.spec, self.workers) / 60)
        if minutes > 1:
            log.warning("this should take about %d minutes in all", minutes)

    def _calibrate(self, draft: _Draft, calibration: Calibration) -> None:
        """Choose the types that fill a size, and round the weights by the text, as were asked."""
        if draft.matrix_bytes is not None:
            draft.plan = calibration.plan_within(draft.matrix_bytes)
            draft.tensors = self._rounded(draft.plan)
            self._lay_out(draft)  # only now is the number of its parts known
        if draft.target.calibrated and not self.request.dry_run:
            draft.tensors, draft.rare_experts = calibration.tensors(draft.plan)

    # Writing

    def _write_model(self, draft: _Draft, workspace: Workspace | None) -> None:
        """Write a target's files, unless an interrupted run did, and read its tensors from them."""
        request = self.request
        self._lay_out(draft)  # again, since calibration gave it other tensors
        imatrix_stamps = stamps(as_list(request.imatrix))
        recipe = digest(
            self.identity, draft.target, draft.plan, request.meta, request.split, imatrix_stamps
        )
        if any(written_recipe(request.output, path) != recipe for path in draft.files):
            self._write(draft.files, workspace, recipe)
        draft.tensors = open_checkpoint(next(iter(draft.files))).tensors

    def _write_projector(self, workspace: Workspace | None) -> None:
        if self.projector is not None:
            path = self.request.projector_path
            self._write({path: model_files.projector_contents(self.projector)}, workspace)
            log.warning("the vision tower is in %s", path)

    def _write_imatrix(self, calibration: Calibration, workspace: Workspace | None) -> None:
        path = self.request.save_imatrix
        if path is not None:
            self._write({path: gguf_contents(calibration.imatrix())}, workspace)

    def _write(
        self, files: Mapping[Path, Contents], workspace: Workspace | None, recipe: str = ""
    ) -> None:
        note_written = None
        if workspace is not None:
            note_written = partial(workspace.note_written, recipe=recipe)
        model_files.write_files(
            files,
            partial(self.progress, "writing"),
            sources=self.inputs,
            before_rename=note_written,
        )

    def _report(self, draft: _Draft) -> QuantizeReport:
        """Return what a target's files hold. A dry run's report reads no weights."""
        source = None if self.request.dry_run else self.source.tensors
        size = model_files.size_of(*draft.files.values())
        return replace(
            report_on(size, draft.tensors, draft.plan.fallbacks, source),
            rare_experts=draft.rare_experts or None,
            name=draft.target.name,
            files=[str(path) for path in draft.files],
        )


def _matrix_bytes(tensors: Mapping[str, Tensor], max_bytes: int, size_as_f16: int) -> int:
    """Return what a file of `max_bytes` leaves for the matrices, after the header and the rest."""
    f16_bytes = sum(budget.choices(tensors[name])[TensorType.F16] for name in matrices(tensors))
    fixed_bytes = size_as_f16 - f16_bytes
    smallest = fixed_bytes + budget.least_bytes(tensors)
    if max_bytes < smallest:
        megabytes = math.ceil(smallest / 10**4) / 100
        raise RushlightError(f"the smallest file for this model is {megabytes:,.2f}MB")
    return max_bytes - fixed_bytes
