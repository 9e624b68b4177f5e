"""transformers' own definition of a model, without its weights."""

import copy
from typing import Any

import torch
import transformers

from etwgpu.backend.recording.shells import Shell
from etwgpu.errors import ExportError


def text_class(config: Any) -> Any:
    """The class that generates with this config, from text or from audio."""
    kind = type(config)
    if config.is_encoder_decoder and kind in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder and kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if not config.is_encoder_decoder and kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return None


def vision_class(config: Any) -> Any:
    """The class that takes images among its tokens."""
    is_listed = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if is_listed and not config.is_encoder_decoder else None


@torch.inference_mode()
def skeleton(config: Any, kind: Any = None) -> Any:
    """The model in float32. What a checkpoint would fill are shells, and the other buffers are real."""
    if (kind := kind or text_class(config)) is None:
        raise ExportError(f"{config.model_type} is no causal language model, so it cannot generate text.")
    try:
        with torch.device("meta"):
            model = kind.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False)
        _compute_buffers(model)
    except Exception as error:
        raise ExportError(
            f"transformers cannot build {config.model_type} from this config: {error}"
        ) from error
    model.eval().requires_grad_(False)
    # It reads only the chosen experts, and needs no loop that depends on the data.
    model.set_experts_implementation("batched_mm")
    for module in model.modules():
        _settle_rope(module)
    _hollow(model)
    return model


def long_context(config: Any) -> tuple[int, Any] | None:
    """For LongRoPE: the most tokens that take its short factors, and a config that has only the long ones."""
    config = copy.deepcopy(config)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    rope["short_factor"] = rope["long_factor"]
    if "long_mscale" in rope:
        rope["short_mscale"] = rope["long_mscale"]
    return int(rope["original_max_position_embeddings"]), config


def _compute_buffers(model: Any) -> None:
    """Those that no checkpoint has, such as RoPE's frequencies. Loading a model does the same."""
    for module in model.modules():
        computed = [name for name in module._non_persistent_buffers_set if module._buffers[name] is not None]
        for name in computed:
            module._buffers[name] = torch.zeros_like(module._buffers[name], device="cpu")
        module._is_hf_initialized = False
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()


def _settle_rope(module: Any) -> None:
    """Keeps the frequencies that it starts with.

    Dynamic RoPE changes them only past the model's limit, which no context exceeds. LongRoPE's others are
    those of a second model, from `long_context`.
    """
    kinds = vars(module).get("rope_type")
    if isinstance(kinds, dict):
        module.rope_type = {layer: "default" if kind == "dynamic" else kind for layer, kind in kinds.items()}
    elif kinds in ("dynamic", "longrope"):
        module.rope_type = "default"


def _hollow(model: Any) -> None:
    """Each module gets shells of its own, since only the checkpoint shows whether weights are really tied."""
    first_names: dict[int, str] = {}
    shells = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        shell = Shell.of(tensor.shape, tensor.dtype)
        shell.weight = name
        shell.tied_to = first_names.setdefault(id(tensor), name)
        # So `get_parameter` accepts it.
        vars(shell)["_is_param"] = isinstance(tensor, torch.nn.Parameter)
        shells.append((name, tensor, shell))
    for name, tensor, shell in shells:
        path, _, own = name.rpartition(".")
        module = model.get_submodule(path)
        for table in (module._parameters, module._buffers):
            if table.get(own) is tensor:
                table[own] = shell
