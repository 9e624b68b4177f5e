import collections
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import etwgpu
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType
from etwgpu.llm import huggingface
from etwgpu.llm.decoder import Decoder, Sampling
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore

GREEDY, PROMPT = Sampling(), list(range(100, 130))


@pytest.fixture(scope="module")
def shared(llama):
    with etwgpu.load(llama[1], lazy=True) as program:
        yield Decoder(program)


@pytest.fixture
def decoder(shared):
    shared.program.reset()
    return shared


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[
        0, len(prompt) :
    ].tolist()


def test_a_prompt_of_two_chunks_gives_eagers_tokens_until_the_context_is_full(decoder, llama):
    assert list(decoder.generate(PROMPT, GREEDY)) == greedy(llama[0], PROMPT, 35)
    assert decoder.chunk == 24 and decoder.speed.stop == "full context"


def test_a_step_is_one_submit_of_at_most_8_dispatches_a_layer_and_8_more(decoder):
    runner = decoder.executable(GREEDY)
    before = runner.submits
    assert len(list(decoder.generate([5], GREEDY, 10))) == 10
    assert runner.submits - before == 10 and runner.dispatches <= 8 * 2 + 8 and not runner.plan.undo


def test_a_step_past_the_end_leaves_no_trace_and_the_cache_serves_the_next_turn(decoder, llama):
    expected = greedy(llama[0], PROMPT, 6)
    answer = list(decoder.generate(PROMPT, GREEDY, ends={expected[-1]}))
    assert answer == expected[: expected.index(expected[-1])] and decoder.speed.stop == "end of text"
    following = [*PROMPT, *answer, 7, 8]
    assert list(decoder.generate(following, GREEDY, 9)) == greedy(llama[0], following, 9)
    assert decoder.speed.prompt_tokens == 2


def test_an_interrupted_generation_leaves_a_usable_model(decoder, llama):
    next(tokens := decoder.generate(PROMPT, GREEDY))
    with pytest.raises(KeyboardInterrupt):
        tokens.throw(KeyboardInterrupt)
    next(stale := decoder.generate(PROMPT[:20], GREEDY))
    assert list(decoder.generate(PROMPT, GREEDY, 5)) == greedy(llama[0], PROMPT, 5)
    with pytest.raises(etwgpu.InputError, match="later generation"):
        next(stale)


@pytest.mark.parametrize(
    "disturb",
    [lambda program: program.reset(), lambda program: program(torch.full((1, 9), 7), torch.arange(9))],
    ids=["a reset", "a call"],
)
def test_no_token_comes_from_a_cache_that_the_program_has_changed(disturb, decoder, llama):
    expected = greedy(llama[0], PROMPT, 5)
    assert list(decoder.generate(PROMPT, GREEDY, 5)) == expected
    disturb(decoder.program)
    assert list(decoder.generate(PROMPT, GREEDY, 5)) == expected
    next(tokens := decoder.generate(PROMPT, GREEDY))
    disturb(decoder.program)
    with pytest.raises(etwgpu.InputError, match="reset or called during this generation"):
        next(tokens)
    assert list(decoder.generate(PROMPT, GREEDY, 5)) == expected


def test_a_thread_gets_its_own_tokens_or_an_error(decoder, llama):
    prompts = [list(range(first, first + 55)) for first in (0, 100, 200)]
    together = threading.Barrier(len(prompts))

    def answers(prompt):
        found = []
        for _ in range(8):
            together.wait(60)
            found.append(tokens := [])
            try:
                for token in decoder.generate(prompt, GREEDY, 4):
                    tokens.append(token)
            except etwgpu.InputError as error:
                assert "later generation" in str(error)
        return found

    with ThreadPoolExecutor(len(prompts)) as pool:
        results = list(pool.map(answers, prompts))
    for prompt, found in zip(prompts, results):
        expected = greedy(llama[0], prompt, 4)
        assert all(tokens and tokens == expected[: len(tokens)] for tokens in found)
    assert all(max(map(len, at_once)) == 4 for at_once in zip(*results))


def test_a_seed_repeats_the_text(decoder):
    first, again, other = (list(decoder.generate([5], Sampling(3.0, seed=seed), 12)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ([1] * 65, {}, "has 65 tokens, but the context holds 64"),
        ([], {}, "empty"),
        ([1, 300], {}, "index 300 is out of range"),
        ([1, -1], {}, "id -1 is out of range"),
        ([1, 2**70], {}, "is out of range"),
        ([[1], [2]], {}, "one prompt at a time"),
        (torch.ones(1, 1, dtype=torch.int64), {}, "one prompt at a time"),
        ([1.5], {}, "whole numbers"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"top_p": 0}, "top_p is 0"),
    ],
)
def test_bad_input_is_named(prompt, sampling, message, decoder, llama):
    with pytest.raises(etwgpu.InputError, match=message):
        list(decoder.generate(prompt, Sampling(**sampling)))
    assert list(decoder.generate([1, 2], GREEDY, 2)) == greedy(llama[0], [1, 2], 2)


def test_another_kind_of_file_is_refused(load_on_gpu):
    with pytest.raises(etwgpu.Unsupported, match="no language model"):
        Decoder(load_on_gpu(torch.neg, torch.ones(2)))


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_tied_embedding_is_stored_and_uploaded_once(quantize, small, etwgpu_load):
    model = small("llama", num_hidden_layers=1, vocab_size=40_000, tie_word_embeddings=True)
    file, table = huggingface.export(model, 8, quantize).buffer, 40_000 * 64 * (0.5625 if quantize else 4)
    decoder = Decoder(etwgpu_load(file, lazy=True))
    next(decoder.generate([1], GREEDY))
    assert table < len(file) < 1.3 * table and table < decoder.program.stats.gpu_bytes < 1.3 * table


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (5, 1.0), (50, 0.7), (0, 0.4), (0, 1.0)])
def test_tokens_are_drawn_with_the_probabilities_of_transformers(top_k, top_p):
    logits = torch.randn(1, 2500, generator=torch.Generator().manual_seed(0)) * 5
    kinds = [TensorType(DType.float32, shape) for shape in ((1, 2500), (3,))]
    graph = Graph([InputSpec(n, "", kind) for n, kind in enumerate(kinds)], outputs=[Ref(2)])
    graph.nodes.append(Node("etwgpu.sample.default", (Ref(0), Ref(1), top_k), {}, (2,)))
    sampler = GraphRunner(graph, WeightStore(get_device(), None))
    # Evenly spaced draws give each token its share, to within one.
    draws = [np.array([1.3, top_p, (n + 0.5) / 200], np.float32) for n in range(200)]
    counts = collections.Counter(sampler.run([logits.numpy(), draw])[0].item() for draw in draws)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 2500)(None, logits / 1.3)).softmax(1)[
        0
    ]
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] - 200 * float(share)) for token, share in enumerate(expected)) <= 1
