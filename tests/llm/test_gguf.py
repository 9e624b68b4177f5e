"""GGUF files, against the models that they were written from."""

import io
import re
import struct

import gguf
import numpy as np
import pytest
import sentencepiece
import torch

import etwgpu
from etwgpu.llm.tokenizer import Tokenizer
from etwgpu.testing.tolerance import relative_error
from tests import gguf_files
from tests.language_models import assert_follows, exported, greedy, random_model
from tests.llm.test_families import EXPERTS, FAMILIES

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
    "rope_theta": 500.0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1000.0}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 7}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = {**QWEN_EXPERTS, "shared_expert_intermediate_size": 96}
# As far as the file has no key for a setting, it is that of the published models.
SETTINGS = {
    "llama": {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "gemma": {"head_dim": 32},
    "gemma2": GEMMA,
    "gemma3_text": {**GEMMA, "num_hidden_layers": 6},
    "gpt2": {"n_inner": 96, "num_key_value_heads": 4},
    "gpt_oss": FAMILIES["gpt_oss"],
    "granite": {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.5,
    },
    "lfm2": {**FAMILIES["lfm2"], "block_auto_adjust_ff_dim": False},
    "mamba": {},
    "mixtral": EXPERTS,
    "phi3": FAMILIES["phi3"],
    "qwen2": {"rope_parameters": YARN, "max_position_embeddings": 1024},
    "qwen2_moe": SHARED,
    "qwen3": {"head_dim": 32},
    "qwen3_5_moe_text": {**FAMILIES["qwen3_5_text"], **SHARED},
    "qwen3_5_text": FAMILIES["qwen3_5_text"],
    "qwen3_moe": {**QWEN_EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 4},
    "starcoder2": {},
}
TEXT = "The tea at 12 o'clock:\n\n  naïve 1234 ✓"


@pytest.fixture(scope="module")
def eager():
    return random_model("llama", num_hidden_layers=1, head_dim=16)


@pytest.mark.slow
@pytest.mark.parametrize("family", SETTINGS)
def test_each_architecture_gives_the_logits_of_eager(family, tmp_path):
    eager = random_model(family, **SETTINGS[family])
    with etwgpu.load(exported(gguf_files.write(eager, tmp_path / "m.gguf"))) as program:
        assert_follows(program, eager, cuts=(0, 9, 11, 12, 13))


@pytest.mark.slow
@pytest.mark.parametrize("family", SETTINGS)
def test_llama_cpp_reads_the_same_model_from_these_files(family, llama_cpp, tmp_path):
    settings = SETTINGS[family]
    if family == "gpt_oss":
        # llama.cpp rounds the ends of YaRN's ramp, which this model's own code does not.
        settings = {**settings, "rope_parameters": YARN, "max_position_embeddings": 1024}
    eager = random_model(family, **settings)
    path = gguf_files.write(eager, tmp_path / "m.gguf")
    exact = ["-ngl", "0", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-c", "64", "-t", "1"]
    llama_cpp("llama-debug", "-m", path, "-p", TEXT, *exact, "--save-logits", "--logits-output-dir", tmp_path)
    ids = torch.tensor([gguf_files.byte_tokenizer(300).encode(TEXT)])
    logits = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-m.bin", np.float32))
    # Its GELU is a table in float16.
    assert relative_error(logits, eager(ids, use_cache=False).logits[0, -1]) < 2e-3


def test_a_split_file_of_several_formats_answers_with_its_own_tokenizer_and_template(tmp_path, monkeypatch):
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path / "cache"))
    eager = random_model("llama", num_hidden_layers=1, head_dim=16, intermediate_size=256)
    formats = {"token_embd": "Q8_0", "attn_q": "Q5_1", "attn_k": "F16", "attn_v": "BF16", "output": "IQ4_NL"}
    formats |= {"ffn_gate": "Q4_0", "ffn_up": "Q4_0", "ffn_down": "Q3_K"}

    def encode(name, array):
        format = formats.get(name.split(".")[-2])
        if format in ("F16", "BF16"):
            return gguf.quantize(array, gguf_files.kind(format)), format
        return format and (gguf_files.random_rows(format, array.shape, seed=len(name)), format)

    gguf_files.load_weights(eager, gguf_files.write(eager, tmp_path / "whole.gguf", encode=encode))
    first = gguf_files.write(eager, tmp_path / "m.gguf", encode=encode, split_max_tensors=5)
    tokenizer = gguf_files.byte_tokenizer(300)
    prompt = tokenizer.encode(f"<u>{TEXT}<a>")
    with etwgpu.LanguageModel(first, context=64) as model:
        assert list(model.generate_tokens(prompt, max_tokens=5)) == (answer := greedy(eager, prompt, 5))
        assert "".join(model.generate(TEXT, max_tokens=5)) == tokenizer.decode(answer).rstrip("\ufffd")
        assert model.speed.prompt_tokens == 1
        assert model.program.method("get_eos_ids")() == [tokenizer.eos_token_id]
        stored = sum(
            spec.type.dtype.itemsize * np.prod(spec.type.shape) for spec in graph_of(model).constants
        )
    in_file = sum(tensor.n_bytes for tensor in gguf.GGUFReader(tmp_path / "whole.gguf").tensors)
    assert stored < 1.03 * in_file
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(etwgpu.FormatError, match="lacks the shard m-00002-of-00003.gguf"):
        etwgpu.LanguageModel(first, context=64)
    with pytest.raises(etwgpu.FormatError, match="one of 3 parts"):
        etwgpu.LanguageModel(first.rename(tmp_path / "renamed.gguf"))


def graph_of(model):
    return model.program.method().sole_executable.graph


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_stay_in_their_blocks(family, tmp_path):
    eager = random_model(family, **SETTINGS[family])
    format = gguf_files.kind("MXFP4")
    for name, weight in eager.named_parameters():
        if name.endswith("_proj") and ".experts." in name:
            rows = weight.mT if family == "gpt_oss" else weight
            rows.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(rows.numpy(), format), format)))

    def encode(name, array):
        return name.endswith("exps.weight") and (gguf.quantize(array, format), format.name)

    path = gguf_files.write(eager, tmp_path / "m.gguf", encode=encode)
    with etwgpu.load(exported(path)) as loaded:
        assert_follows(loaded, eager)
        constants = loaded.method().sole_executable.graph.constants
    experts = {spec.type.dtype.name for spec in constants if re.search(r"experts\.\w+_proj/", spec.key)}
    assert experts == {"int32", "uint8"}


def sentence_pieces():
    """The metadata of a vocabulary like Llama 2's."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(gguf_files.__doc__.split(".") + ["The tea at the clock"]),
        model_writer=file,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    fields = {
        "model": "llama",
        "pre": "default",
        "tokens": [pieces.id_to_piece(n) for n in range(300)],
        "scores": [pieces.get_score(n) for n in range(300)],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * 41],
        "merges": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["gpt-2", "smollm", "llama-bpe", "qwen2", "gpt-4o", "sentencepiece"])
def test_a_text_has_the_tokens_that_llama_cpp_gives_it(rule, eager, llama_cpp, tmp_path):
    metadata = {"tokenizer.ggml.pre": rule, "tokenizer.ggml.add_bos_token": rule == "llama-bpe"}
    if rule == "sentencepiece":
        metadata = sentence_pieces()
    path = gguf_files.write(eager, tmp_path / "m.gguf", metadata=metadata)
    tokenizer = Tokenizer(str(exported(path).parent))
    for text in (TEXT, "a<|im_end|>a 112 a1"):
        expected = llama_cpp("llama-tokenize", "-m", path, "-p", text, "--ids", "--log-disable")
        assert tokenizer.encode(text) == [*map(int, re.findall(rb"\d+", expected))]


def with_format(data, number):
    """The format is the last but one field of a tensor's entry."""
    place = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    return data[:place] + struct.pack("<I", number) + data[place + 4 :]


DAMAGES = {
    "empty": (lambda data: b"", "cut short or damaged"),
    "cut in the header": (lambda data: data[:900], "cut short or damaged .its header does not end"),
    "cut in the weights": (lambda data: data[:-9], "cut short or damaged .it ends before output.weight"),
    "a pointer of Git LFS": (lambda data: b"version https://git-lfs.github.com/spec/v1", "is no GGUF file"),
    "a later version": (lambda data: b"GGUF\4" + data[5:], "version 4 of GGUF"),
    "a huge count": (lambda data: data[:8] + b"\xff" * 7 + data[15:], "header does not end"),
    "a known format that is not read": (lambda data: with_format(data, 16), "block format IQ2_XXS"),
    "an unknown format": (lambda data: with_format(data, 200), "block format number 200"),
    "a lost tensor": (lambda data: data.replace(b"ffn_up", b"ffn_xy"), "blk.0.ffn_xy.weight"),
    "a lost key": (lambda data: data.replace(b"block_count", b"block_xxxxx"), "lacks 'llama.block_count'"),
    "another architecture": (lambda data: data.replace(b"llama", b"rwkv9"), "architecture rwkv9"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_file_gets_one_sentence_and_leaves_nothing(damage, eager, tmp_path):
    change, message = DAMAGES[damage]
    path = gguf_files.write(eager, tmp_path / "m.gguf")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(etwgpu.Error, match=message) as caught:
        exported(path)
    assert "\n" not in str(caught.value) and list(tmp_path.iterdir()) == [path]
