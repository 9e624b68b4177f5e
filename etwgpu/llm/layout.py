"""The names on which an exported language model and its readers agree."""

from typing import Any

import numpy as np

# In the folder.
PROGRAM = "model.pte"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
# How audio or images become the model's inputs. The last is transformers' own.
SPEECH = "speech.json"
VISION = "vision.json"
MEDIA_FILES = (SPEECH, VISION, "processor_config.json")
FILES = (PROGRAM, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, GENERATION_CONFIG, *MEDIA_FILES)
# What was exported, and how. A folder that has it is one of ours.
ORIGIN = "etwgpu.json"

# Constant methods. ExecuTorch's own exports have the first two too.
CONTEXT = "get_max_context_len"
END_TOKENS = "get_eos_ids"
# A sequence of more tokens than this gives goes, from its start, through the methods that end in `LONG`.
SHORT_CONTEXT = "get_short_context_len"
LONG = "_long"

# The method for several sequences over a paged cache. docs/format.md has its arguments.
STEP = "step"
MAX_SEQUENCES = 256

# Of an encoder-decoder: the method that fills a row of the states which start with `SOURCE`, and the
# constant method with the decoder's first tokens.
ENCODE = "encode"
SOURCE = "source."
START_TOKENS = "get_start_ids"
# Of a vision-language model: from a picture to its tokens' features, and a `STEP` that takes those.
ENCODE_PICTURE = "encode_picture"
STEP_PICTURES = "step_pictures"

# A state whose name starts with this sums up all tokens so far, so it cannot be rewound. It has a row for
# each sequence. Any other state of `STEP` has a slot for each token, along its second dimension.
RECURRENT = "recurrent."

DEFAULT_CONTEXT = 2048
# Longer pieces of a prompt are no faster, and take more memory.
MAX_CHUNK = 512
# The sizes for which kernels are chosen.
USUAL_CHUNK = 64
USUAL_KEYS = 512


def token_list(ids: Any) -> list[int]:
    """Configs and files give one id, several, or none."""
    return [] if ids is None else [int(id) for id in np.ravel(ids)]


def is_gguf(source: str) -> bool:
    return source.lower().endswith(".gguf")
