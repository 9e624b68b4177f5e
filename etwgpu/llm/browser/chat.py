"""The engine's graphs for one sequence, and the rules of the model's text."""

from collections.abc import Callable
from typing import Any, NamedTuple

from etwgpu.errors import Unsupported
from etwgpu.ir.graph import Graph
from etwgpu.llm import layout
from etwgpu.llm.browser import media
from etwgpu.llm.engine import graphs, models
from etwgpu.llm.engine.scheduler import Step
from etwgpu.llm.engine.sequence import Picture, Sequence, Source
from etwgpu.llm.text import LanguageModel
from etwgpu.llm.tokenizer import Tokenizer


class Chat(NamedTuple):
    graphs: dict[str, Graph]
    settings: dict[str, Any]
    tokenizer: bytes


def chat_of(model: LanguageModel, note: Callable[[str], None] = lambda line: None) -> Chat:
    """The model must have been opened for one sequence, with the least cache."""
    inner = model.engine.model
    limits = inner.limits
    folder = model.path.parent
    found = _text_graphs(inner)
    states = (state.name.removeprefix(inner.board.prefix) for state in found["token"].states)
    text = Tokenizer(str(folder))
    settings = {
        "context": limits.context,
        "shortContext": limits.short_context,
        "leastChunk": limits.least_chunk,
        "chunk": limits.chunk,
        "keyBucket": models.KEY_BUCKET,
        "inputs": inner.input_roles,
        "vocabulary": inner.board.vocabulary,
        "rewinds": not any(name.startswith(layout.RECURRENT) for name in states),
        "starts": model.engine.start_tokens,
        "ends": sorted(model.end_tokens),
        "template": text.template,
        "hasParts": model.takes_images,
        "special": text.special,
    }
    if model.takes_audio:
        settings["speech"], found["spectrogram"] = media.speech_of(folder)
    if model.takes_images:
        try:
            settings["images"] = media.image_rules(folder, limits.context)
        except Unsupported as error:
            note(f"The page takes only text. {error}")
        else:
            with_picture = Sequence([0], pictures=[Picture(Source([]), 0, 1)])
            found["pictures"] = inner.graph(Step([with_picture], limits.chunk, 0))
            found["tower"] = model.program.method(layout.ENCODE_PICTURE).sole_executable.graph
    return Chat(found, settings, text.files[layout.TOKENIZER])


def _text_graphs(model: models.Model) -> dict[str, Graph]:
    """Where there is no "prompt", "token" takes any number of tokens."""
    limits = model.limits
    found = {"sample": graphs.sampler(model.board)}
    if layout.ENCODE in model.program.method_names:
        found["encode"] = model.encoder_graph()
    for kind, suffix in enumerate(("", layout.LONG)[: 1 + (limits.short_context < limits.context)]):
        found[f"token{suffix}"] = model.graph(Step([Sequence([0])], 1, kind))
        if 1 < limits.least_chunk <= limits.chunk:
            found[f"prompt{suffix}"] = model.graph(Step([Sequence([0])], limits.chunk, kind))
    return found
