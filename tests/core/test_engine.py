"""Whatever the engine does to save work, a job's tokens are those of a plain loop over a fresh cache."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from rushlight.core.engine.engine import Engine
from rushlight.core.engine.job import Job
from rushlight.core.engine.speculation import DraftModel, Lookup
from rushlight.core.models.transformer import Feed
from rushlight.core.sampling import Candidates, Draw, LogitBias, Penalties, Temperature, TopK
from rushlight.errors import RushlightError
from tests.core.tiny import HIDDEN, random_ids, tiny_llama


@pytest.fixture(scope="module")
def model():
    return tiny_llama()


def plain_loop(model, prompt, chain, count):
    cache, ids = model.new_cache(), list(prompt)
    for _ in range(count):
        candidates = Candidates.everything(model.logits([Feed(cache, ids[cache.length :])])[0])
        for stage in chain:
            candidates = stage(candidates, ids)
        ids.append(int(candidates.ids[candidates.logits.argmax()]))
    return ids[len(prompt) :]


def finish(engine, job):
    list(engine.tokens(engine.submit(job)))
    return job


def sampled(seed):
    return [Penalties(1.1), TopK(20), Temperature(0.9), Draw(seed)]


def test_a_batch_equals_solo_runs_and_reads_a_shared_prefix_once(model):
    engine, shared = Engine(model), random_ids(300)
    jobs = [engine.submit(Job([shared + random_ids(1 + n % 7, n)], sampled(n), 3 + n % 9)) for n in range(40)]
    for job in jobs:
        assert list(engine.tokens(job)) == plain_loop(model, job.prompt[0], job.chain, job.max_tokens)
    assert sum(job.reused_tokens < 300 for job in jobs) == 1


def test_a_warm_cache_gives_the_cold_logits(model):
    a, engine = random_ids(280), Engine(model)
    for prompt, reused in [(a, 0), (a, 279), ([*a[:100], 1, 2], 100), (a, 279), (a[:50], 49)]:
        warm, cold = (finish(e, Job([prompt], max_tokens=4, top_logprobs=200)) for e in (engine, Engine(model)))
        assert warm.logprobs == cold.logprobs
        assert warm.reused_tokens == reused


def test_threads_share_one_engine(model):
    engine = Engine(model, Lookup)
    jobs = [Job([random_ids(5 + 9 * n)], sampled(n), 20) for n in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(partial(finish, engine), jobs))
    assert [job.output for job in jobs] == [plain_loop(model, job.prompt[0], job.chain, 20) for job in jobs]


@pytest.mark.parametrize("chain", [[], [Temperature(0.3), Draw(1)]], ids=["greedy", "sampled"])
@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_speculation_changes_no_token(model, drafter, chain):
    chain = [LogitBias(dict.fromkeys(range(4), 9.0)), *chain]  # few tokens, so that the text repeats itself
    engine = Engine(model, Lookup if drafter == "lookup" else partial(DraftModel, tiny_llama("Q8_0")))
    chain = chain[1:] if drafter == "model" else chain
    job = finish(engine, Job([random_ids(200)], chain, 150))
    assert job.output == plain_loop(model, job.prompt[0], chain, 150)
    assert 0 < job.accepted_tokens < job.drafted_tokens
    again = finish(engine, Job([[*job.ids, 5]], chain, 5))  # no rejected guess was left in the cache
    assert again.output == plain_loop(model, again.prompt[0], chain, 5)


def test_lookup_copies_and_backs_off():
    lookup, text = Lookup(), list(range(100, 140))
    assert lookup.propose(text, 11) == []
    assert lookup.propose(text + text[:20], 11) == text[20:31]
    for _ in range(3):
        lookup.learn(proposed=4, accepted=0)
    assert lookup.propose([*text, *text[:20], 7, *text[30:34]], 11) == []


def test_a_paced_job_takes_a_new_chain_at_the_next_token(model):
    engine = Engine(model, Lookup)
    paced = engine.submit(Job([[1, 2]], max_tokens=3, paced=True))
    tokens = engine.tokens(paced)
    first = next(tokens)
    finish(engine, Job([[3]], max_tokens=10))
    paced.chain = [LogitBias({42: 99.0})]
    assert [first, *tokens] == [*plain_loop(model, [1, 2], [], 1), 42, 42]


def test_one_job_failing_or_leaving_spares_the_others(model):
    def broken(candidates, history):
        raise KeyError("mine")

    engine = Engine(model)
    bad, left, good = (engine.submit(Job([[n]], chain, 9)) for n, chain in enumerate([[broken], [], []]))
    tokens = engine.tokens(left)
    next(tokens)
    tokens.close()
    assert list(engine.tokens(good)) == plain_loop(model, [2], [], 9)
    assert left.output_length == 1
    with pytest.raises(KeyError):
        list(engine.tokens(bad))


def test_an_interrupted_step_loses_nothing(model):
    interruptions = [KeyboardInterrupt()]

    def interrupt(candidates, history):
        if len(history) == 6 and interruptions:
            raise interruptions.pop()
        return candidates

    engine = Engine(model)
    first, second = (engine.submit(Job([[n, 1, 2]], chain, 9)) for n, chain in enumerate([[interrupt], []]))
    with pytest.raises(KeyboardInterrupt):
        list(engine.tokens(first))
    assert list(engine.tokens(second)) == plain_loop(model, [1, 1, 2], [], 9)


def test_the_context_is_a_hard_limit(model):
    engine = Engine(model, Lookup)
    for length, written in [(690, 11), (700, 1)]:
        job = finish(engine, Job([[1] * length]))
        assert (job.output_length, job.ending) == (written, "length")
    with pytest.raises(RushlightError, match=r"701 tokens.* 700"):
        engine.submit(Job([[1] * 701]))


def test_ids_and_rows_mix_across_chunks(model):
    ids = random_ids(300)
    job = finish(Engine(model), Job([ids[:3], model.embed(ids[3:270]), ids[270:]], max_tokens=5))
    assert job.output == plain_loop(model, ids, [], 5)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ([], "empty"),
        ([200], "outside the vocabulary"),
        ([-1], "outside the vocabulary"),
        (np.zeros((2, 3), np.float32), "shape"),
        (np.full((2, HIDDEN), np.nan, np.float32), "NaN"),
    ],
)
def test_bad_prompts_are_refused(model, part, message):
    with pytest.raises(RushlightError, match=message):
        Engine(model).submit(Job([part]))


def test_prompt_logprobs(model):
    ids = random_ids(270)
    logits = model.logits([Feed(model.new_cache(), ids, 270)])[:-1].astype(np.float64)
    want = logits[np.arange(269), ids[1:]] - np.log(np.exp(logits).sum(1))
    job = finish(Engine(model), Job([ids], max_tokens=0, score_prompt=True))
    np.testing.assert_allclose([entry.logprob for entry in job.prompt_logprobs], want, atol=1e-5)
