"""transformers' models, arguments and results, as they come."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from transformers import BatchEncoding, BatchFeature

import etwgpu

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def encoded(*shape, form=torch.as_tensor):
    ids = np.random.default_rng(0).integers(50, size=shape)
    return BatchEncoding({"input_ids": form(ids), "attention_mask": form(np.ones_like(ids))})


@pytest.fixture(scope="module")
def llama(export, tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **SMALL)).eval()
    example = encoded(5, form=np.ndarray.tolist)
    shapes = {name: {1: torch.export.Dim.AUTO} for name in example}
    export(model, example, dynamic_shapes=shapes).save(path := tmp_path_factory.mktemp("llama") / "model.pte")
    return model, path


def test_a_default_llama_takes_a_tokenizers_result_and_gives_its_own_class(llama):
    model, path = llama
    assert model.config.use_cache
    with etwgpu.load(path) as program:
        for length, form in ((3, torch.as_tensor), (9, np.asarray), (4, np.ndarray.tolist)):
            wanted = model(**encoded(1, length))
            given = encoded(1, length, form=form)
            for got in (program(given), *program.map([given])):
                assert type(got) is type(wanted)
                torch.testing.assert_close(torch.as_tensor(got.logits), wanted.logits)
        assert not program.stats.cpu_ops
        with pytest.raises(etwgpu.InputError, match="input_ids: its rows differ in length"):
            program(BatchEncoding({"input_ids": [[1], [2, 3]], "attention_mask": [[1], [1, 1]]}))


def test_without_transformers_a_result_is_a_mapping(llama):
    script = f"""import sys, numpy, etwgpu
ones = numpy.ones((1, 3), "int64")
result = etwgpu.load({str(llama[1])!r})(input_ids=ones, attention_mask=ones)
assert result.logits is result[0] and "transformers" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_comparison_takes_them_too(llama):
    etwgpu.testing.assert_matches_eager(llama[0], encoded(2, 4))


def test_a_processors_result_may_be_the_one_argument(load_on_gpu):
    def features(value):
        return BatchFeature({"pixel_values": [np.full((3, 2), value, np.float32)]})

    program = load_on_gpu(lambda batch: batch["pixel_values"].sum((1, 2)), features(1))
    assert [program(features(value)).tolist() for value in (2, 3)] == [[12], [18]]
