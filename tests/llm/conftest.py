import pytest
import torch
import transformers

from etwgpu.llm import huggingface

SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(scope="session")
def small(export):
    """Makes a random model of a family. Its weights are large, so that every token depends on the context."""

    def small(family, **settings):
        torch.manual_seed(0)
        tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        config = transformers.AutoConfig.for_model(
            family, **SIZES | HEADS | tokens | settings, initializer_range=0.2
        )
        return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)

    return small


@pytest.fixture(scope="session")
def llama(small):
    """A model, and its file with a context of 64, which takes a prompt in pieces of 24."""
    model = small("llama", tie_word_embeddings=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface, "MAX_CHUNK", 24)
        return model, huggingface.export(model, 64).buffer
