"""What a chat page needs of a language model: the engine's graphs for one sequence, and its text's rules."""

from typing import Any, NamedTuple

from etwgpu.errors import Unsupported
from etwgpu.ir.graph import Graph
from etwgpu.llm import layout
from etwgpu.llm.engine import graphs, models
from etwgpu.llm.engine.scheduler import Step
from etwgpu.llm.engine.sequence import Sequence
from etwgpu.llm.text import LanguageModel
from etwgpu.llm.tokenizer import Tokenizer


class Chat(NamedTuple):
    # "prompt" and "token", the same for long sequences if the model has a second form, and "sample".
    graphs: dict[str, Graph]
    settings: dict[str, Any]
    tokenizer: bytes


def chat_of(model: LanguageModel) -> Chat:
    """The model must have been opened for one sequence, with the least cache."""
    paged = model.engine.model
    if not isinstance(paged, models.PagedModel):
        raise Unsupported("A chat page needs a folder that `etwgpu export` wrote. Export the model again.")
    if layout.ENCODE in model.program.method_names:
        raise Unsupported("A chat page cannot run an encoder-decoder, such as Whisper or T5.")
    limits = paged.limits
    found = {"sample": graphs.sampler(paged.board)}
    for kind, suffix in enumerate(("", layout.LONG)[: 1 + (limits.short_context < limits.context)]):
        found[f"token{suffix}"] = paged.graph(Step([Sequence([0])], 1, kind))
        if limits.chunk > 1:
            found[f"prompt{suffix}"] = paged.graph(Step([Sequence([0])], limits.chunk, kind))
    states = found["token"].states
    text = Tokenizer(str(model.path.parent))
    settings = {
        "context": limits.context,
        "shortContext": limits.short_context,
        "leastChunk": models.LEAST_CHUNK,
        "chunk": limits.chunk,
        "keyBucket": models.KEY_BUCKET,
        "vocabulary": paged.board.vocabulary,
        "rewinds": not any(state.name.startswith(paged.board.prefix + layout.RECURRENT) for state in states),
        "ends": sorted(model.end_tokens),
        "template": text.template,
        "special": text.special,
    }
    return Chat(found, settings, text.files[layout.TOKENIZER])
