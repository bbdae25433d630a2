"""A folder for what a long run has worked out so far, so that the same command can go on from there."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from rushlight.core.quant.spool import Spool
from rushlight.core.tensors.tensor import Floats
from rushlight.errors import RushlightError, log
from rushlight.files import replacing

T = TypeVar("T")


class Workspace:
    def __init__(self, folder: Path, files: ExitStack) -> None:
        self.folder, self.files = folder, files

    def kept(self, name: str, make: Callable[[], T]) -> T:
        """A result that JSON can hold, made only once."""
        if not (path := self.folder / f"{name}.json").exists():
            data = json.dumps(make()).encode()
            with replacing(path) as file:
                file.write(data)
        return cast(T, json.loads(path.read_bytes()))

    def spool(self, name: str) -> Spool:
        (path := self.folder / f"{name}.spool").touch()
        return Spool(self.files.enter_context(path.open("r+b")))

    def save_block(self, spool: Spool, stream: Floats, notes: dict[str, Any]) -> None:
        spool.file.flush()
        os.fsync(spool.file.fileno())
        with replacing(Path(spool.file.name).with_suffix(".npz")) as file:
            np.savez(file, stream=stream, notes=json.dumps(notes))

    def last_block(self, spool: Spool) -> tuple[Floats, dict[str, Any]] | None:
        if not (path := Path(spool.file.name).with_suffix(".npz")).exists():
            return None
        with np.load(path) as saved:
            return saved["stream"], json.loads(saved["notes"].item())


@contextmanager
def workspace_for(output: Path, identity: str) -> Iterator[Workspace]:
    """It is left behind only by an interruption. `identity` stands for everything that the results depend on."""
    root, interrupted = output.with_name(f".{output.name[:100]}.resume"), False
    try:
        if (root / identity).is_dir():
            log.warning("going on from where the last run was stopped")
        else:
            shutil.rmtree(root, ignore_errors=True)
            (root / identity).mkdir(parents=True)
        with ExitStack() as files:
            yield Workspace(root / identity, files)
    except KeyboardInterrupt:
        interrupted = True
        log.warning("the same command will go on from here; %s holds the work so far", root)
        raise
    except OSError as error:
        raise RushlightError(f"cannot write {output}: {error.strerror or error}") from None
    finally:
        if not interrupted:
            shutil.rmtree(root, ignore_errors=True)
