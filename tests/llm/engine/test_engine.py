import collections
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import etwgpu
from etwgpu.llm import huggingface
from etwgpu.llm.decoder import Decoder, Sampling
from etwgpu.llm.engine.sequence import Sequence
from etwgpu.runtime.player.player import Pending

GREEDY, PROMPT = Sampling(), list(range(100, 130))


@pytest.fixture(scope="module")
def shared(llama):
    with etwgpu.load(llama[1], lazy=True) as program:
        # The cache holds 100 tokens.
        yield Decoder(program, 4, 100 * 512)


@pytest.fixture
def decoder(shared):
    shared.program.reset()
    return shared


def greedy(model, prompt, count, **options):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)[
        0, len(prompt) :
    ].tolist()


def test_a_prompt_of_two_chunks_gives_eagers_tokens_until_the_context_is_full(decoder, llama):
    assert list(decoder.generate(PROMPT, GREEDY)) == greedy(llama[0], PROMPT, 35)
    assert decoder.chunk == 24 and decoder.speed.stop == "full context"


def test_a_step_is_one_submit_of_at_most_6_dispatches_a_layer_and_6_more(decoder):
    runner = decoder.executable(GREEDY)
    before = runner.submits
    assert len(list(decoder.generate([5], GREEDY, 10))) == 10
    assert runner.submits - before == 10 and runner.dispatches <= 6 * 2 + 6 and not runner.plan.undo


def test_a_step_past_the_end_leaves_no_trace_and_the_cache_serves_the_next_turn(decoder, llama):
    expected = greedy(llama[0], PROMPT, 6)
    answer = list(decoder.generate(PROMPT, GREEDY, ends={expected[-1]}))
    assert answer == expected[: expected.index(expected[-1])] and decoder.speed.stop == "end of text"
    following = [*PROMPT, *answer, 7, 8]
    assert list(decoder.generate(following, GREEDY, 9)) == greedy(llama[0], following, 9)
    assert decoder.speed.prompt_tokens == 2


def together(engine, sequences):
    for sequence in sequences:
        engine.submit(sequence)
    engine.run_until(lambda: engine.is_idle)
    assert engine.scheduler.cache.free_blocks == engine.scheduler.cache.blocks
    return [sequence.answer for sequence in sequences]


def test_more_sequences_than_the_cache_holds_each_give_eagers_tokens(decoder, llama):
    prompts = [PROMPT, [7], [*PROMPT[:20], 3], PROMPT[5:], [8, 9, 10], PROMPT]
    answers = together(decoder.engine, [Sequence(list(prompt), max_tokens=30) for prompt in prompts])
    assert answers == [greedy(llama[0], prompt, 30) for prompt in prompts]
    assert decoder.engine.scheduler.cache.blocks == 100


def test_the_files_own_step_takes_a_padded_batch_at_any_slots(decoder, llama):
    step, ids = decoder.program.method("step"), torch.tensor([[5, 6, 7, 8], [5, 6, 9, 1]])
    rows = torch.zeros(2, 2, dtype=torch.int64)
    step(ids[:1, :2], torch.tensor([[0, 1]]), torch.tensor([[40, 3]]), rows[:1])
    # The second sequence starts anew.
    slots = torch.tensor([[~40, 40, 3, 17, 63], [~0, ~0, ~0, 0, 20]])
    logits = step(ids[:, 2:], torch.tensor([[2, 3], [0, 1]]), slots, rows)
    expected = torch.cat([llama[0](own).logits[:, -1] for own in (ids[:1], ids[1:, 2:])])
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


def test_a_step_that_fails_ends_only_its_own_sequences(decoder, llama):
    # No caller can pass this token, which makes the GPU report a fault.
    good, bad = Sequence([1], max_tokens=9), Sequence([*PROMPT, 300, *PROMPT[:9]])
    assert together(decoder.engine, [good, bad]) == [greedy(llama[0], [1], 9), []]
    assert "300 is out of range" in str(bad.error)


@pytest.mark.parametrize("call", [1, 2, 4])
def test_an_interrupt_ends_only_the_generation_that_it_meets(call, decoder, llama, monkeypatch):
    calls, result = itertools.count(1), Pending.result

    def interrupted(pending):
        if next(calls) == call:
            raise KeyboardInterrupt
        return result(pending)

    first = next(other := decoder.generate(PROMPT[:20], GREEDY, 12))
    monkeypatch.setattr(Pending, "result", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(decoder.generate(PROMPT, GREEDY))
    assert [first, *other] == greedy(llama[0], PROMPT[:20], 12)


@pytest.mark.parametrize(
    "disturb",
    [lambda program: program.reset(), lambda program: program(torch.full((1, 9), 7), torch.arange(9))],
    ids=["a reset", "a call"],
)
def test_no_token_comes_from_a_cache_that_the_program_has_changed(disturb, decoder, llama):
    expected = greedy(llama[0], PROMPT, 5)
    assert list(decoder.generate(PROMPT, GREEDY, 5)) == expected
    disturb(decoder.program)
    first = next(tokens := decoder.generate(PROMPT, GREEDY, 5))
    disturb(decoder.program)
    assert [first, *tokens] == expected


def test_each_thread_gets_its_own_tokens(decoder, llama):
    prompts = [list(range(first, first + 10 + first // 9)) for first in range(0, 240, 40)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: list(decoder.generate(prompt, GREEDY, 9)), prompts * 2))
    assert answers == [greedy(llama[0], prompt, 9) for prompt in prompts] * 2


def test_options_are_each_sequences_own_and_compile_nothing(decoder, llama):
    def penalized(tokens, logits):
        for token, times in collections.Counter(tokens[0, 3:].tolist()).items():
            logits[0, token] -= 0.5 + 1.5 * times
        logits[0, 44] += 4
        return logits

    engine, prompt = decoder.engine, [1, 2, 3]
    engine.warm_up()
    compiled = decoder.program.device.compiled
    options = [
        Sampling(repetition_penalty=1.7),
        Sampling(presence_penalty=0.5, frequency_penalty=1.5, logit_bias={44: 4}),
        Sampling(logprobs=3),
        Sampling(2.0, seed=5, top_k=0),
        Sampling(2.0, seed=5, top_k=0, top_p=0.9),
        Sampling(2.0, seed=6, top_k=7, min_p=0.1),
    ]
    sequences = [Sequence(list(prompt), sampling, 12) for sampling in options]
    answers = together(engine, sequences)
    assert answers == [list(decoder.generate(prompt, sampling, 12)) for sampling in options]
    assert decoder.program.device.compiled == compiled
    assert answers[0] == greedy(llama[0], prompt, 12, repetition_penalty=1.7)
    assert answers[1] == greedy(llama[0], prompt, 12, logits_processor=[penalized]) != answers[2]
    scores = llama[0](torch.tensor([prompt + answers[2]])).logits[0, 2:-1].log_softmax(1).topk(3)
    for token, values, ids in zip(sequences[2].output, *scores, strict=True):
        assert token.likeliest == tuple(
            (id, pytest.approx(x, abs=1e-4)) for id, x in zip(ids, values.tolist())
        )
        assert token.logprob == token.likeliest[0][1]


@pytest.mark.slow
def test_a_file_with_only_the_two_input_form_runs_one_sequence_at_a_time(small, etwgpu_load):
    model = small("llama", num_hidden_layers=1)
    decoder = Decoder(etwgpu_load(huggingface.export(model, 48).buffer, lazy=True))
    prompts = [PROMPT, [7], [*PROMPT[:20], 3]]
    answers = together(decoder.engine, [Sequence(list(prompt), max_tokens=8) for prompt in prompts])
    assert answers == [greedy(model, prompt, 8) for prompt in prompts]
    assert list(decoder.generate(PROMPT[:22], GREEDY, 4)) == greedy(model, PROMPT[:22], 4)
    assert decoder.speed.prompt_tokens == 2


def test_a_seed_repeats_the_text(decoder):
    first, again, other = (list(decoder.generate([5], Sampling(3.0, seed=seed), 12)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ([1] * 65, {}, "has 65 tokens, but the context holds 64"),
        ([], {}, "empty"),
        ([1, 300], {}, "id 300 is out of range"),
        ([1, -1], {}, "id -1 is out of range"),
        ([1, 2**70], {}, "is out of range"),
        ([[1], [2]], {}, "one prompt at a time"),
        (torch.ones(1, 1, dtype=torch.int64), {}, "one prompt at a time"),
        ([1.5], {}, "whole numbers"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"top_p": 0}, "top_p is 0"),
        ([1], {"min_p": float("nan")}, "min_p is nan"),
        ([1], {"logit_bias": {300: 1}}, "id 300 is out of range"),
        ([1], {"logprobs": 21}, "logprobs is 21"),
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
