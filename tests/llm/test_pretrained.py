"""Pretrained language models from the Hugging Face hub, against eager."""

import itertools
import pydoc_data.topics

import gguf
import pytest
import torch
import transformers

import etwgpu
from etwgpu.llm import huggingface
from etwgpu.llm.decoder import Decoder, Sampling
from etwgpu.testing.tolerance import relative_error
from tests import gguf_files

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("export")]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The ferry left the harbour at seven, as it had on every weekday for thirty years. Fog lay on the water, "
    "and the few passengers stayed inside with their coffee. "
    "Halfway across, the engine coughed twice and stopped. "
)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def pretrained(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()


def test_smollm2_gives_eagers_64_greedy_tokens():
    prompts = ["Why is the sky blue?", "Write a long poem about rain.", "Explain quicksort with Python code."]
    prompts += ["Erkläre ausführlich, was ein Vulkan ist.", f"{STORY * 12}\nContinue this story at length."]
    eager = pretrained(SMOL)
    eager.generation_config.eos_token_id = None  # Both go on past the end of an answer.
    with etwgpu.LanguageModel(SMOL) as model:
        decoder = Decoder(model.program)
        for prompt in prompts:
            chat = [{"role": "user", "content": prompt}]
            ids = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            # Without a mask, transformers would take the template's end-of-turn tokens for padding.
            given = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=int)}
            expected = eager.generate(**given, max_new_tokens=64, do_sample=False)[0, len(ids) :]
            assert list(decoder.generate(ids, Sampling(), 64)) == expected.tolist() and len(expected) == 64
        assert len(ids) > decoder.chunk
        answer = "".join(model.generate("What is the capital of France?"))
        assert "Paris" in answer and model.speed.stop == "end of text"


def test_smollm2_in_int4_has_the_perplexity_of_the_same_model_in_eager(etwgpu_load):
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(STORY, return_tensors="pt").input_ids
    traced = huggingface.traced(pretrained(SMOL), 128, "int4")
    cuts = [0, *range(8, ids.shape[1])]

    def perplexity(model):
        logits = [model(ids[:, a:b], torch.arange(a, b)) for a, b in itertools.pairwise(cuts)]
        return float(torch.nn.functional.cross_entropy(torch.cat(logits), ids[0, 8:]).exp())

    ours = perplexity(etwgpu_load(etwgpu.export(traced).buffer))
    assert ours == pytest.approx(perplexity(traced.module()), rel=0.01) and ours < 100


@pytest.fixture(scope="module")
def quantized_by_llama_cpp(llama_cpp, tmp_path_factory):
    """Gives the GGUF file of SmolLM2 in a format, and the model in eager with its dequantized weights."""
    folder = tmp_path_factory.mktemp("gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    whole = gguf_files.write(
        pretrained(SMOL), folder / "f32.gguf", tokenizer, None, {"tokenizer.ggml.pre": "smollm"}
    )

    def quantized(format, *options):
        path = folder / f"{format}.gguf"
        llama_cpp("llama-quantize", *options, whole, path, format)
        eager = pretrained(SMOL)
        gguf_files.load_weights(eager, path)
        return path, eager

    return quantized


def perplexities(model, eager, count):
    """Of both, on the start of a page of Python's manual."""
    ids = model.tokenizer(pydoc_data.topics.topics["objects"], return_tensors="pt").input_ids[:, :count]
    own = [model.program(ids[:, n : n + 1], torch.tensor([n])) for n in range(count - 1)]
    assert not model.program.stats.cpu_ops
    both = torch.cat(own), eager(ids).logits[0, :-1]
    return [float(torch.nn.functional.cross_entropy(logits, ids[0, 1:]).exp()) for logits in both]


@pytest.mark.parametrize("format", ["Q4_K_M", "Q8_0"])
def test_smollm2_from_llama_quantize_has_the_perplexity_of_its_weights_in_eager(
    format, quantized_by_llama_cpp
):
    path, eager = quantized_by_llama_cpp(format)
    with etwgpu.LanguageModel(path) as model:
        ours, expected = perplexities(model, eager, 256)
        print(f"{format}: {ours:.4f}, and {expected:.4f} in eager")
        assert ours == pytest.approx(expected, rel=0.01) and ours < 20
        assert "Paris" in "".join(model.generate("What is the capital of France?", max_tokens=20))


def test_int4_beats_q4_0_with_a_q8_0_embedding_in_as_many_bytes(quantized_by_llama_cpp):
    path, eager = quantized_by_llama_cpp("Q4_0", "--pure", "--token-embedding-type", "q8_0")
    their_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    with etwgpu.LanguageModel(SMOL, quantize="int4") as model:
        ours, theirs = perplexities(model, eager, 512)
        nbytes = model.path.stat().st_size
        print(f"int4: {ours:.2f} in {nbytes:,} bytes; Q4_0: {theirs:.2f} in {their_bytes:,}")
        assert ours < theirs and nbytes <= 1.05 * their_bytes
        assert "Paris" in "".join(model.generate("Capital of France?", max_tokens=20))


def test_gpt2_matches_eager_through_a_prefill_and_20_steps(etwgpu_load):
    model = pretrained("openai-community/gpt2")
    ids = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")(
        STORY, return_tensors="pt"
    ).input_ids
    program, expected = etwgpu_load(huggingface.export(model, 128).buffer), model(ids).logits
    for a, b in itertools.pairwise([0, *range(17, 38)]):
        assert relative_error(program(ids[:, a:b], torch.arange(a, b)), expected[:, b - 1]) < 1e-4
    assert not program.stats.cpu_ops
