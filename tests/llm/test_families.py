"""Each kind of architecture, from a checkpoint to eager's tokens."""

import pytest
import torch

import etwgpu
from tests.language_models import assert_follows, exported, greedy, random_model, saved

EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
FAMILIES = {
    "qwen3_moe": {**EXPERTS, "moe_intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1},
    "mixtral": EXPERTS,
    "gpt_oss": {**EXPERTS, "head_dim": 16, "sliding_window": 7},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        **EXPERTS,
        **MAMBA2,
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 64,
    },
    "mamba": {"num_hidden_layers": 1, "tie_word_embeddings": False},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 32,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    # The first prompt's answer crosses from the short factors to the long ones.
    "phi3": {
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 14,
        "max_position_embeddings": 64,
    },
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 64},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 32, "init_std": 0.2, "pad_token_id": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 7},
    "qwen3": {"head_dim": 24},
    "gemma": {"head_dim": 256, "num_key_value_heads": 1},
    "gemma2": {"head_dim": 32, "sliding_window": 7},
    "gemma3_text": {"head_dim": 16, "sliding_window": 7},
    "phi": {"hidden_size": 80},
    "gpt2": {},
    "roberta": {"is_decoder": True, "pad_token_id": 1},
}
ONE_AT_A_TIME = ("gpt_neo", "roberta")
QUICK = ("qwen3_moe", "mamba")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_three_prompts_that_share_prefixes_give_eagers_tokens(family, tmp_path):
    eager = random_model(family, **FAMILIES[family])
    tokens = torch.randint(2, 300, (40,)).tolist()
    with etwgpu.LanguageModel(exported(saved(eager, tmp_path / family))) as model:
        for prompt in (tokens[:11], tokens, [*tokens[:35], 7, 8]):
            assert list(model.generate_tokens(prompt, max_tokens=6)) == greedy(eager, prompt, 6)
        assert model.speed.prompt_tokens <= 5
        prompts = [tokens[:3], tokens[20:], tokens[30:]]
        answers = [model.complete(prompt, max_tokens=5) for prompt in prompts]
        for answer in answers:
            answer.start()
        model.engine.run_until(lambda: model.engine.is_idle)
        assert [answer.sequence.answer for answer in answers] == [greedy(eager, p, 5) for p in prompts]
        assert (model.engine.model.limits.sequences == 1) == (family in ONE_AT_A_TIME)
        assert_follows(model.program, eager, cuts=(0, 9, 11, 12, 13))


def test_a_recurrent_state_stays_right_when_a_step_was_submitted_in_vain(tmp_path):
    eager = random_model("mamba", **FAMILIES["mamba"])
    prompt = [5, 6, 7]
    answer = greedy(eager, prompt, 3)
    with etwgpu.LanguageModel(exported(saved(eager, tmp_path / "mamba"))) as model:
        for following in ([*prompt, *answer, 9], [*prompt, *answer[:2], 9], [*prompt, 9], prompt):
            steps = model.generate_tokens(prompt)
            assert [next(steps) for _ in answer] == answer
            assert list(model.generate_tokens(following, max_tokens=3)) == greedy(eager, following, 3)
