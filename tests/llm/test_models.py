"""Exported decoders against eager, through a prefill and 20 steps."""

import itertools

import pytest
import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from torch import nn
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import etwgpu
from etwgpu.llm import huggingface
from etwgpu.llm.decoder import Decoder, Sampling
from etwgpu.testing.tolerance import relative_error

CUTS = [0, 13, 15, *range(18, 39)]


def assert_follows(program, model, limit=1e-4):
    ids = torch.randint(300, (1, CUTS[-1]))
    expected = model(ids).logits
    for start, stop in itertools.pairwise(CUTS):
        assert (
            relative_error(program(ids[:, start:stop], torch.arange(start, stop)), expected[:, stop - 1])
            < limit
        )
    assert not program.stats.cpu_ops


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("qwen3", {"head_dim": 24, "num_hidden_layers": 1}, marks=pytest.mark.slow),
        pytest.param("gemma2", {"head_dim": 32, "sliding_window": 7}, marks=pytest.mark.slow),
        pytest.param("gemma", {"head_dim": 256, "num_key_value_heads": 1}, marks=pytest.mark.slow),
        pytest.param("gemma3_text", {"head_dim": 16, "sliding_window": 7}, marks=pytest.mark.slow),
        pytest.param("phi", {"hidden_size": 80}, marks=pytest.mark.slow),
        pytest.param("phi3", {}, marks=pytest.mark.slow),
    ],
)
def test_a_family_matches_eager(family, settings, small, etwgpu_load):
    model = small(family, **settings)
    assert_follows(etwgpu_load(huggingface.export(model, 48).buffer), model)


@pytest.mark.slow
def test_half_precision_halves_the_cache(small, etwgpu_load):
    model = small("llama", num_hidden_layers=1)
    program = etwgpu_load(huggingface.export(model, 48, precision="f16").buffer)
    assert_follows(program, model, 1e-2)
    states = program.method().sole_executable.graph.states
    assert {state.type.dtype.name for state in states if "_cache" in state.name} == {"float16"}


@pytest.mark.slow
def test_hugging_faces_own_wrapper_computes_only_the_logits_that_are_used(small, export, etwgpu_load):
    model, ids = small("llama", num_hidden_layers=1), torch.randint(300, (1, 20))
    model.generation_config.cache_implementation = "static"
    cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=48)
    call, length = {"input_ids": ids, "cache_position": torch.arange(20)}, Dim("n", min=1, max=40)
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    program = etwgpu_load(export(cached, (), call, dynamic_shapes=shapes).buffer)
    assert relative_error(program(**call), expected := model(ids).logits) < 1e-4
    decoder = Decoder(program)
    assert next(decoder.generate(ids[0], Sampling())) == expected[0, -1].argmax() and decoder.context == 48
    sampler = decoder.executable(Sampling())
    timings = sampler.profile(
        [ids.numpy(), torch.arange(20).numpy(), torch.zeros(1).numpy(), ids[0, :1].numpy()]
    )
    head = [t for t in timings if any("lm_head" in sampler.graph.nodes[n].module for n in t.dispatch.nodes)]
    assert [timing.flops for timing in head if timing.flops] == [2 * 64 * 300]


class LlamaOps(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form
        self.register_buffer("keys", torch.zeros(1, 40, 2, 12))
        self.register_buffer("values", torch.zeros(1, 40, 2, 12))

    def forward(self, q, k, v, position):
        start, llama = position[0].item(), torch.ops.llama
        torch._check(start >= 0)
        if self.form == "fused":
            return llama.sdpa_with_kv_cache(
                q, k, v, self.keys, self.values, start, q.shape[1], None, 0.0, True
            )
        llama.update_cache(k, self.keys, start)
        llama.update_cache(v, self.values, start)
        if self.form == "causal":
            return llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)
        back = position[0] + torch.arange(q.shape[1])[:, None] - torch.arange(40)
        window = torch.where((back >= 0) & (back < 5), 0.0, -torch.inf)
        return llama.custom_sdpa(q, self.keys, self.values, start, window)


@pytest.mark.parametrize("form", ["fused", "causal", "masked"])
def test_executorchs_llama_ops(form, load_on_gpu):
    def call(start, stop):
        return *(torch.randn(1, stop - start, heads, 12) for heads in (6, 2, 2)), torch.tensor([start])

    model, length = LlamaOps(form), {1: Dim("n", min=1, max=30)}
    program = load_on_gpu(LlamaOps(form), *call(0, 4), dynamic_shapes=[length] * 3 + [None])
    for cut in itertools.pairwise(CUTS):
        torch.testing.assert_close(program(*(args := call(*cut))), model(*args), rtol=1e-4, atol=1e-5)
    assert not program.stats.cpu_ops and not program.method().signature.omissions
    with pytest.raises(etwgpu.InputError, match="position 40 is beyond a cache of 40|<= 40"):
        program(*call(38, 41))
