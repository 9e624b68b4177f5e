"""Sounds and pictures, and small random models that take them."""

import io

import av
import numpy as np
import tokenizers
import transformers
from PIL import Image

from tests.language_models import HEADS, SIZES, letters, random_weights

RATE = 16000
TEXT = SIZES | HEADS | {"vocab_size": 104, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


def noise(seconds):
    """Its loudness and colour change several times a second."""
    random = np.random.default_rng(int(100 * seconds))
    times = np.arange(int(seconds * RATE)) / RATE
    pitch, gain = (random.uniform(0.05, 1, int(5 * seconds) + 1)[(5 * times).astype(int)] for _ in range(2))
    return (gain * (np.sin(2e4 * pitch * times) + 0.1 * random.standard_normal(len(times))) / 2).astype("f4")


def encoded_audio(channels, rate, container, codec):
    """A file's bytes, from `[channels, samples]`."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels, "f4"), "fltp", layout)
    frame.sample_rate = rate
    frame.pts = 0
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def picture(width, height, seed=0):
    blocks = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height))


def photographs():
    """The paths of scikit-learn's temple and flower."""
    from sklearn.datasets import load_sample_images

    return load_sample_images().filenames


def with_tokens(*special, **options):
    """`letters`, with these special tokens after them."""
    inner = letters().backend_tokenizer
    inner.add_special_tokens([tokenizers.AddedToken(token, special=True) for token in special])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **options)


def small_whisper(folder):
    """Its window is 2 s. It gives the model, its processor, and their folder."""
    names = ["endoftext", "startoftranscript", "en", "fr", "de", "translate", "transcribe", "startofprev"]
    marked = [f"<|{name}|>" for name in (*names, "notimestamps")]
    tokenizer = with_tokens(*marked, eos_token=marked[0])
    end, start, *languages, translate, transcribe, earlier, plain = tokenizer.convert_tokens_to_ids(marked)
    ids = {"eos_token_id": end, "bos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=plain + 102,
        d_model=32,
        max_source_positions=100,
        max_target_positions=24,
        tie_word_embeddings=False,
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **ids,
    )
    model = random_weights(transformers.WhisperForConditionalGeneration(config))
    # Or a hundred timestamps would always outweigh any letter.
    model.proj_out.weight[plain + 1 :] *= 0.5
    model.generation_config = transformers.GenerationConfig(
        max_length=24,
        is_multilingual=True,
        lang_to_id=dict(zip(marked[2:5], languages)),
        task_to_id={"translate": translate, "transcribe": transcribe},
        no_timestamps_token_id=plain,
        prev_sot_token_id=earlier,
        max_initial_timestamp_index=20,
        suppress_tokens=[3, 4, start, *languages, translate, transcribe, earlier],
        begin_suppress_tokens=[7, end],
        **ids,
    )
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    for part in (model, extractor, tokenizer):
        part.save_pretrained(folder)
    extractor.tokenizer = tokenizer
    return model, extractor, folder


def _template(image):
    parts = f"{{% for p in m.content %}}{{{{ '{image}' if p.type == 'image' else p.text }}}}{{% endfor %}}"
    return f"{{% for m in messages %}}[{{{{ m.role[0] }}}}]{parts}{{% endfor %}}[a]"


def _idefics3():
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = with_tokens(
        "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places
    )
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    processor = transformers.Idefics3Processor(images, tokenizer, 4, chat_template=_template("<image>"))
    config = transformers.Idefics3Config(
        text_config=TEXT, vision_config=TOWER, image_token_id=94, scale_factor=2, pad_token_id=0
    )
    return config, processor


def _gemma3():
    special = {"image_token": "<soft>", "boi_token": "<begin>", "eoi_token": "<end>"}
    tokenizer = with_tokens(*special.values(), extra_special_tokens=special)
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, _template("<begin>"), 16)
    layers = {"head_dim": 16, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=TEXT | layers,
        vision_config=TOWER,
        mm_tokens_per_image=16,
        image_token_index=94,
        # Or it only repeats the prompt's last token.
        tie_word_embeddings=False,
    )
    return config, processor


def _fast_vlm():
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 128}, crop_size=128)
    tokenizer = with_tokens("<image>")
    processor = transformers.LlavaProcessor(images, tokenizer, 64, "full", _template("<image>"))
    sizes = {"inference_mode": True, "layers": (1,) * 5, "embed_dims": (8, 8, 16, 32, 32)}
    tower = {
        "model_type": "timm_wrapper",
        "architecture": "fastvit_mci3",
        "hidden_size": 64,
        "model_args": sizes,
    }
    config = transformers.FastVlmConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=tower | {"global_pool": "avg"},
        image_token_id=94,
    )
    return config, processor


def _qwen2_5_vl():
    tokenizer = with_tokens("<|image_pad|>", "<|video_pad|>", "<|vision_start|>")
    images = transformers.Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 2000}
    )
    template = _template("<|vision_start|><|image_pad|>")
    videos = transformers.Qwen2VLVideoProcessor()
    processor = transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=template)
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}},
        vision_config=tower | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        image_token_id=94,
        video_token_id=95,
        vision_start_token_id=96,
    )
    return config, processor


VISION_FAMILIES = {"idefics3": _idefics3, "gemma3": _gemma3, "fast_vlm": _fast_vlm, "qwen2_5_vl": _qwen2_5_vl}


def small_vision_model(family, folder):
    """It gives the model, its processor, and their folder."""
    config, processor = VISION_FAMILIES[family]()
    model = random_weights(transformers.AutoModelForImageTextToText.from_config(config))
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor, folder
