"""The native backend's logits do not depend on threads, chunking, the rest of the batch, or where a cache came from."""

import numpy as np
import pytest

from rushlight.core.models.transformer import Feed
from tests.core.tiny import random_ids, tiny_llama

IDS = random_ids(560)


def logits_in_chunks(model, sizes, company=0):
    cache, others, rows = model.new_cache(), [model.new_cache() for _ in range(company)], []
    for size in sizes:
        feeds = [Feed(other, random_ids(1 + index % 3, cache.length)) for index, other in enumerate(others)]
        rows.append(model.logits([*feeds, Feed(cache, IDS[cache.length :][:size], size)])[-size:].copy())
    return np.vstack(rows)


@pytest.mark.parametrize(
    ("kind", "cache_type"), [("F32", "f16"), ("BF16", "f16"), ("Q8_0", "q8_0"), ("Q4_0", "f16"), ("Q5_1", "f16")]
)
def test_logits_are_bit_identical(kind, cache_type):
    whole = logits_in_chunks(tiny_llama(kind, 1, cache_type=cache_type), [560])
    for threads, sizes, company in [
        (2, [256, 256, 48], 0),
        (3, [1, 2, 3, 5, 7, 235, 1, 1, 1, 1, 290, 12, 1], 0),
        (5, [250, *[1] * 10, 299, 1], 2),
        (2, [255, 1, 1, 302, 1], 17),
    ]:
        model = tiny_llama(kind, threads, cache_type=cache_type)
        assert np.array_equal(logits_in_chunks(model, sizes, company), whole)


def test_forks_and_truncations_do_not_disturb_each_other(backend):
    model = tiny_llama("F32", backend=backend)
    parent = model.new_cache()
    model.logits([Feed(parent, IDS[:540])])
    before = model.logits([Feed(parent.fork(540), [7])]).copy()
    child = parent.fork(530)
    child.truncate(300)  # into a page that it shares with the parent
    model.logits([Feed(child, random_ids(250))])
    assert np.array_equal(model.logits([Feed(parent, [7])]), before)


def test_embedding_rows_give_exactly_the_logits_of_their_ids(backend):
    model = tiny_llama(backend=backend)
    from_ids = model.logits([Feed(model.new_cache(), IDS[:9], 9)]).copy()
    assert np.array_equal(model.logits([Feed(model.new_cache(), model.embed(IDS[:9]), 9)]), from_ids)


def test_the_cache_grows_a_page_at_a_time_whatever_the_context(backend):
    model = tiny_llama(backend=backend, context=1 << 20)
    cache = model.new_cache()
    model.logits([Feed(cache, IDS[:8])])
    assert cache.nbytes == 256 * 2 * 2 * 2 * 16 * 2  # slots, layers, keys and values, heads, dimensions, bytes
