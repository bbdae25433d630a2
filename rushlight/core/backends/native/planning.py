"""Divides a batch's attention into tasks, and writes the tables that the attention kernels read."""

import struct
from array import array
from collections.abc import Sequence

import numpy as np

from rushlight.core.backends.native.kernels.attention import TASK_WORDS
from rushlight.core.backends.native.memory import address, allocate
from rushlight.core.backends.ops import Span
from rushlight.core.cache import PAGE_SLOTS

TASK_ROWS = 12  # a whole number of query tiles, which take turns at a page while it is in the processor's cache


class Plan:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.header = np.zeros(4, np.int64)
        self.page_bytes = self.partial_bytes = 0  # the most that the program's attention needs; the latter for a row
        self.partials = allocate(0)
        self.partials_at = 0

    def write(self, spans: Sequence[Span]) -> None:
        """The words are in the order that `kernels.attention` names them."""
        addresses: list[int] = []
        for span in spans:
            room = PAGE_SLOTS * sum(page.nbytes == self.page_bytes for page in span.cache.pages)
            if (
                not 0
                <= span.cache.length
                < span.cache.length + span.count
                <= room
                == PAGE_SLOTS * len(span.cache.pages)
            ):
                raise ValueError("a span must have rows, and room for them in its cache")
            addresses += map(address, span.cache.pages)
        self.pages = array("q", addresses)
        pages_at, partial = address(self.pages), 0
        rows: list[int] = []  # each one's first task
        tasks: list[int] = []
        for span in spans:
            start, end = span.cache.length, span.cache.length + span.count
            mutual = min(span.horizon, end) - 1
            # A few rows make too few tasks for all the threads, so each of their pages is a task of its own.
            split = span.count <= TASK_ROWS and len(spans) < 4 * self.threads
            for first in range(start, end, TASK_ROWS):
                count = min(TASK_ROWS, end - first)
                pages = max(first + count - 1, mutual) // PAGE_SLOTS + 1
                parts, step = (pages, 1) if split else (1, pages)
                first_task = len(tasks) // TASK_WORDS
                for page in range(0, pages, step):
                    tasks += len(rows), count, first, mutual, pages_at, page, page + step, partial, parts
                    partial += count
                rows += [first_task] * count
            pages_at += 8 * len(span.cache.pages)
        if len(self.partials) < partial * self.partial_bytes:
            self.partials = allocate(2 * partial * self.partial_bytes)
            self.partials_at = address(self.partials)
        self.tables = array("q", rows + tasks)
        rows_at = address(self.tables)
        header = len(tasks) // TASK_WORDS, rows_at, rows_at + 8 * len(rows), self.partials_at
        struct.pack_into("4q", self.header.data, 0, *header)
