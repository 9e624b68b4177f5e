"""The policy alone. A dictionary stands in for the model's memory, and notes the prefix behind each entry."""

import random

import pytest

from etwgpu.llm.engine.caches import PagedCache
from etwgpu.llm.engine.scheduler import Limits, Scheduler
from etwgpu.llm.engine.sequence import Sequence

CONTEXT = 48
END = 0


def following(tokens):
    return hash(tuple(tokens)) % 11


class Simulation:
    """Like the engine, it plans each step before it has read the one before."""

    def __init__(self, blocks, rows=0, sequences=4, short_context=CONTEXT, chunk=8):
        self.cache = PagedCache(blocks, CONTEXT, rows)
        self.scheduler = Scheduler(self.cache, Limits(CONTEXT, short_context, sequences, 3, chunk))
        self.has_rows = bool(rows)
        self.slots, self.rows, self.flight, self.steps = {}, {}, {}, []

    def add(self, prompt, max_tokens=None, ends=()):
        self.scheduler.waiting.append(sequence := Sequence(list(prompt), max_tokens=max_tokens, ends=ends))
        return sequence

    def turn(self, submits=True):
        earlier, self.flight = self.flight, {}
        if (step := self.scheduler.next_step()) and submits:
            self.steps.append(step)
            written = [self.compute(sequence, step, earlier) for sequence in step.sequences]
            self.rows.update(written)
            self.scheduler.submitted(step)
        for sequence, token in earlier.items():
            sequence.pending = None
            if not sequence.is_over:
                sequence.tokens.append(token)
                sequence.settle(CONTEXT)
        self.flight = {sequence: token for sequence, token in self.flight.items() if not sequence.is_over}
        for sequence in self.flight:
            sequence.pending = 0
        self.scheduler.retire()

    def compute(self, sequence, step, earlier):
        tokens = sequence.tokens + ([earlier[sequence]] if sequence.pending is not None else [])
        first, stop = sequence.fed, sequence.fed + step.length
        assert stop <= len(tokens) and step.kind == (len(tokens) > self.scheduler.limits.short_context)
        source, row = self.cache.advance_rows(sequence)
        assert not self.has_rows or not first or self.rows[source] == (step.kind, *tokens[:first])
        for position, slot in enumerate(self.cache.slots(sequence)[:stop]):
            if position >= first:
                self.slots[slot] = (step.kind, *tokens[: position + 1])
            assert self.slots[slot] == (step.kind, *tokens[: position + 1]) and slot < self.cache.blocks
        if stop == len(tokens):
            self.flight[sequence] = following(tokens)
        return row, (step.kind, *tokens[:stop])

    def finish(self):
        for _ in range(10_000):
            self.turn()
            if not self.scheduler.running and not self.scheduler.waiting:
                return
        raise AssertionError("It makes no progress.")


@pytest.mark.parametrize("seed", range(60))
def test_any_traffic_reads_only_its_own_prefixes_and_frees_every_block(seed):
    rng = random.Random(seed)
    rows, short_context = rng.choice([0, 0, 6]), rng.choice([CONTEXT, 20])
    simulation = Simulation(rng.choice([CONTEXT, 70, 400]), rows, 4, short_context, rng.choice([1, 8]))
    sequences = []
    for _ in range(25):
        start = rng.choice(sequences).tokens[: rng.choice([rng.randrange(40), 40])] if sequences else []
        prompt = start + [rng.randrange(1, 3) for _ in range(rng.randrange(not start, 9))]
        sequences.append(simulation.add(prompt, rng.choice([None, 1, 5]), rng.choice([(), (END,)])))
        for _ in range(rng.randrange(8)):
            simulation.turn(submits=rng.random() < 0.8)
        if rng.random() < 0.2:
            rng.choice(sequences).cancelled = True
    simulation.finish()
    assert simulation.cache.free_blocks == simulation.cache.blocks
    for sequence in sequences:
        assert sequence.is_over
        for length in range(sequence.prompt_length, len(sequence.tokens)):
            assert sequence.tokens[length] == following(sequence.tokens[:length])


def test_a_prefix_of_requests_that_come_together_is_read_and_stored_once():
    simulation = Simulation(blocks=CONTEXT)
    sequences = [simulation.add([*range(1, 31), last], 3) for last in range(50, 54)]
    simulation.finish()
    assert [sequence.speed.prompt_tokens for sequence in sequences] == [31, 1, 1, 1]
    assert max(len(step.sequences) for step in simulation.steps) > 2


def test_a_long_prompt_takes_turns_with_those_that_decode():
    simulation = Simulation(blocks=200)
    simulation.add([1])
    simulation.turn()
    simulation.add(range(2, 42), 1)
    simulation.finish()
    assert [step.length for step in simulation.steps[1:11]] == [8, 1] * 5


def test_when_blocks_run_out_the_latest_waits_and_then_goes_on():
    simulation = Simulation(blocks=CONTEXT)
    first, second = simulation.add([1]), simulation.add([2])
    while not first.is_over:
        simulation.turn()
    assert 20 < len(second.tokens) < 30
    simulation.finish()
    assert second.speed.stop == "full context"
