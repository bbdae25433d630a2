"""A model's life, and what the commands do that Python can do too."""

import gc
import json
import os
import queue
import signal
import threading
import weakref
from unittest.mock import ANY
from urllib.request import urlopen

import numpy as np
import pytest

import rushlight
from rushlight import RushlightError
from rushlight.core.backends.native import matrices
from tests.checkpoints import FAMILIES, IDS, extend
from tests.writing import TINY, command, shared_model


@pytest.mark.parametrize("how", ["del", "close"])
def test_the_weights_go_at_once_without_a_garbage_collection(how, backend):
    gc.disable()
    try:
        model = rushlight.load(TINY, threads=1, backend=backend, draft=TINY)
        model.generate("hello", max_tokens=3, regex="[a-z]+")
        model.embed("hello")
        alive = [
            weakref.ref(each)
            for each in (model.engine.model.load_head().matrix, model.engine.model.ops)
        ]
        alive.append(weakref.ref(model.checkpoint))
        if how == "close":
            model.close()
        else:
            del model
        assert [each() for each in alive] == [None] * 3
    finally:
        gc.enable()


def test_a_closed_model_says_so_to_old_and_new_requests():
    with rushlight.load(TINY, threads=1) as model:
        done, waiting = model.stream("a", max_tokens=2), model.stream("b", ignore_eos=True)
        text = done.result().text
    assert done.result().text == text
    for request in waiting.result, lambda: model.generate("c"), lambda: model.embed("c"):
        with pytest.raises(RushlightError, match="has been closed"):
            request()
    model.close()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_that_is_forked_during_a_step_can_generate():
    model = rushlight.load(TINY, threads=2)
    expected = model.generate("hello", max_tokens=5, temp=0).output_ids
    in_step = threading.Event()
    forked = threading.Event()

    def wait_for_fork(candidates, history):
        in_step.set()
        forked.wait()
        return candidates

    def child_works():
        with pytest.raises(RushlightError, match="forked"):
            other.result()
        return model.generate("hello", max_tokens=5, temp=0).output_ids == expected

    other = model.stream("other", stages=[wait_for_fork], max_tokens=1)
    thread = threading.Thread(target=other.result)
    thread.start()
    in_step.wait()
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(0 if child_works() else 1)
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    assert other.result().finish_reason != "cancelled"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_has_all_its_threads():
    model = rushlight.load(TINY, threads=3)
    expected = model.generate("hello", max_tokens=5, temp=0).output_ids
    pool = model.engine.model.ops.pool

    def child_works():
        alive = [worker.is_alive() for worker in pool.workers]
        if alive != [True] * (model.engine.model.ops.threads - 1) or pool.lock.locked():
            return False
        return model.generate("hello", max_tokens=5, temp=0).output_ids == expected

    with pool.lock:  # as if another thread were in a pass
        child = os.fork()
        if child == 0:
            try:
                os._exit(0 if child_works() else 1)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_info_follows_the_options_of_loading(tmp_path):
    path = FAMILIES / "qwen35"
    plain = rushlight.info(path)
    chosen = rushlight.info(path, context=32, cache_type="q8_0", quantize="Q8_0")
    options = "--context", 32, "--cache-type", "q8_0", "--quantize", "Q8_0"
    printed = command("info", *options, "--json", model=str(path)).json
    assert printed | {"memory_available": ANY} == chosen

    # One layer has two KV heads of 32.
    assert plain["cache_bytes_per_token"] == 2 * 2 * 64
    assert chosen["cache_bytes_per_token"] == 2 * 2 * 34
    # Three layers have 6 matrices of 8 by 8, and 3 past inputs of 80 channels.
    assert plain["recurrent_state_bytes"] == 3 * 4 * (6 * 8 * 8 + 3 * 80)
    assert (plain["used_context"], chosen["used_context"], chosen["context"]) == (64, 32, 64)

    written = rushlight.quantize(TINY, tmp_path / "q.gguf", type="Q4_0")
    written_bytes = sum(tensor.bytes for tensor in written.tensors)
    assert rushlight.info(TINY, quantize="q4_0")["bytes"] == written_bytes


def test_the_reference_of_a_perplexity_has_the_full_cache():
    def kl(*options):
        return command(
            "perplexity", "-", "--against", TINY, "--json", *options, stdin=b"hello world " * 30
        ).json["kl"]

    assert kl() == 0 < kl("--cache-type", "q8_0")


def test_a_benchmark_leaves_the_prefix_cache_alone():
    model = rushlight.load(TINY, threads=1)
    prompt = model.generate("hello " * 9, max_tokens=1).prompt_ids
    result = model.benchmark(prompt_tokens=0, gen_tokens=3, depth=5, repeats=1, profile=True)
    assert result.prefill is None and "attention" in result.decode.milliseconds_per_token
    assert model.generate(prompt, max_tokens=1).timings.cached_tokens == len(prompt) - 1
    with pytest.raises(RushlightError, match="repeats should be above 0"):
        model.benchmark(repeats=0)


def test_a_benchmark_copies_mapped_weights_and_no_answer_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "MAX_BYTES_COPIED_AT_ONCE", 0)
    rushlight.quantize(TINY, tmp_path / "tiny.gguf", type="Q8_0")
    model = rushlight.load(tmp_path / "tiny.gguf", threads=1)
    head_parts = model.engine.model.load_head().matrix.parts
    before = answers_of(model.engine.model)
    assert not head_parts[0].layout.interleaved
    model.benchmark(prompt_tokens=0, gen_tokens=1, repeats=1)
    assert head_parts[0].layout.interleaved
    assert np.array_equal(answers_of(model.engine.model), before)


def answers_of(transformer):
    """Return the logits of a prompt, and of one more token."""
    state = transformer.new_state()
    return [extend(transformer, state, ids) for ids in (IDS[:5], IDS[:6])]


def test_embedding_to_a_file_resumes(tmp_path, caplog):
    model, texts, out = shared_model(), [f"text {n}" for n in range(150)], tmp_path / "vectors.npy"
    with pytest.raises(RushlightError, match="input 100: an input is a text"):
        model.embed_to_file([*texts[:100], None], out)
    assert not out.exists()
    with pytest.raises(RushlightError, match="input 120: "):
        model.embed_to_file([*texts[:120], None], out)
    assert model.embed_to_file(iter(texts), out) == 150
    assert "after row 120" in caplog.text
    assert np.array_equal(np.load(out), model.embed(texts))
    assert list(tmp_path.iterdir()) == [out]


def test_serve_runs_in_a_thread_until_it_is_stopped():
    started = queue.Queue()
    thread = threading.Thread(
        target=rushlight.serve, args=[shared_model()], kwargs={"port": 0, "ready": started.put}
    )
    thread.start()
    server = started.get(timeout=60)
    try:
        with urlopen(f"{server.url}/models") as answer:
            assert [card["id"] for card in json.load(answer)["data"]] == ["chatglm3-f16.bin"]
    finally:
        server.stop()
        thread.join(60)
    assert not thread.is_alive()
