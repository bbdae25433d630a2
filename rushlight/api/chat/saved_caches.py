"""A chat's attention cache on disk, so that a long chat resumes without being read again.

The file is: magic, identity (32 bytes), the number of ids (u32), the ids (i32), the pages, a CRC-32 of it all.
It only ever saves time: one that is missing, stale or damaged is ignored.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rushlight.api.chat.saved_chats import private_folder
from rushlight.core.cache import PAGE_SLOTS
from rushlight.core.engine.prefix_cache import Prefix
from rushlight.core.machine import require_memory
from rushlight.errors import RushlightError, log
from rushlight.files import cache_folder, remove_leftovers, replacing

if TYPE_CHECKING:
    from rushlight.api.model import Model

MAGIC = b"rushlight-cache1"
HEADER = struct.Struct("<16s32sI")
CHECKSUM = struct.Struct("<I")
FOLDER_BYTES = 4 << 30  # for all chats together; those least recently saved go first


def cache_path(chat: Path) -> Path:
    return cache_folder() / "chats" / f"{hashlib.sha256(os.fsencode(chat.resolve())).hexdigest()[:32]}.cache"


def save_cache(model: "Model", ids: Sequence[int], chat: Path) -> None:
    """Stores as much of `ids` as the engine has read."""
    known, cache = model.engine.cached(ids)
    if not known or cache.nbytes > FOLDER_BYTES:
        return
    path, checksum = cache_path(chat), 0
    remove_leftovers(path)
    _make_room(private_folder(path.parent), cache.nbytes, path)
    with replacing(path, private=True) as file:
        head = HEADER.pack(MAGIC, _identity(model), len(known)) + np.array(known, "<i4").tobytes()
        for block in (memoryview(head), *(page.data for page in cache.pages)):
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        file.write(CHECKSUM.pack(checksum))


def restore_cache(model: "Model", chat: Path) -> list[int]:
    """Offers the stored cache to the engine, and gives the ids that it holds."""
    try:
        prefix = _read(model, cache_path(chat))
    except (OSError, ValueError, struct.error, RushlightError) as error:
        log.info("no cache for %s: %s", chat, error)
        return []
    model.engine.remember(prefix)
    return list(prefix.ids)


def _read(model: "Model", path: Path) -> Prefix:
    transformer = model.engine.model
    with path.open("rb") as file:
        head = file.read(HEADER.size)
        magic, identity, count = HEADER.unpack(head)
        if (magic, identity) != (MAGIC, _identity(model)) or count > model.context:
            raise ValueError("it was made for another model or backend")
        slots, cache = transformer.prefix_slots + count, transformer.ops.new_cache(transformer.cache_shape)
        size = -(-slots // PAGE_SLOTS) * cache.new_page().nbytes
        if os.fstat(file.fileno()).st_size != HEADER.size + 4 * count + size + CHECKSUM.size:
            raise ValueError("it has the wrong size")
        require_memory(size, "it")
        ids = file.read(4 * count)
        checksum = zlib.crc32(head + ids)
        cache.reserve(slots)
        for page in cache.pages:
            file.readinto(page.data)
            checksum = zlib.crc32(page.data, checksum)
        if file.read() != CHECKSUM.pack(checksum):
            raise ValueError("it is damaged")
    cache.length = slots
    return Prefix(np.frombuffer(ids, "<i4").tolist(), cache)


def _identity(model: "Model") -> bytes:
    """All that the numbers in a page depend on, apart from the ids."""
    transformer = model.engine.model
    facts = model.file_stamps, model.origin.get("quantize"), model.config, transformer.cache_shape
    return hashlib.sha256(repr((*facts, transformer.ops.fingerprint)).encode()).digest()


def _make_room(folder: Path, needed: int, replaced: Path) -> None:
    others = [(entry.stat(), Path(entry)) for entry in os.scandir(folder) if entry.name != replaced.name]
    for status, path in sorted(others, key=lambda other: -other[0].st_mtime_ns):
        needed += status.st_size
        if needed > FOLDER_BYTES:
            path.unlink(missing_ok=True)
