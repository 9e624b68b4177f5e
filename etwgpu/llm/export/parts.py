"""Records the methods of each kind of model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from etwgpu.errors import Error
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, TensorType
from etwgpu.llm import layout
from etwgpu.llm.export import architecture, encoders, forward, paged, pictures
from etwgpu.llm.export.checkpoint import Checkpoint
from etwgpu.serialization.pte_writer import Delegated


@dataclass
class Parts:
    """All of an export but its weights. The constants of its graphs are in `data`, or name the model's."""

    model: Any
    constants: dict[str, int | list[int]]
    vocabulary: int = 0
    methods: dict[str, Delegated] = field(default_factory=dict)
    data: dict[str, bytes] = field(default_factory=dict)
    # JSON by the name of its file, and the processor to save in place of the tokenizer.
    settings: dict[str, Any] = field(default_factory=dict)
    processor: Any = None

    def add_decoder(self, recorded: forward.Recorded, context: int, suffix: str = "") -> None:
        self.vocabulary = recorded.vocabulary
        self.data |= recorded.data
        graphs = paged.methods(recorded.graph, context) if recorded.is_paged else {"forward": recorded.graph}
        for name, graph in graphs.items():
            self.add_step(name + suffix, graph)

    def add_step(self, name: str, graph: Graph) -> None:
        tokens = graph.inputs[0].type
        assert isinstance(tokens, TensorType)
        self.methods[name] = Delegated(graph, TensorType(DType.float32, (tokens.shape[0], self.vocabulary)))


def record_parts(checkpoint: Checkpoint, context: int, precision: str, say: Callable[[str], None]) -> Parts:
    config = checkpoint.config
    if config.is_encoder_decoder:
        return _encoder_decoder(checkpoint, context, precision)
    if kind := architecture.vision_class(config):
        try:
            return _vision_language(checkpoint, kind, context, precision)
        except Error as error:
            if not architecture.text_class(config):
                raise
            say(f"Only its text model is exported. {error}")
    return _decoder_only(checkpoint, None, context, precision)


def _skeleton(checkpoint: Checkpoint, config: Any, kind: Any = None) -> Any:
    model = architecture.skeleton(config, kind)
    checkpoint.adapt(model)
    return model


def _decoder_only(checkpoint: Checkpoint, kind: Any, context: int, precision: str) -> Parts:
    parts = Parts(_skeleton(checkpoint, checkpoint.config, kind), {layout.CONTEXT: context})
    parts.add_decoder(forward.record(forward.Caller(parts.model), context, precision), context)
    if (long := architecture.long_context(checkpoint.config)) and long[0] < context:
        parts.constants[layout.SHORT_CONTEXT] = long[0]
        caller = forward.Caller(_skeleton(checkpoint, long[1], kind))
        parts.add_decoder(forward.record(caller, context, precision), context, layout.LONG)
    return parts


def _encoder_decoder(checkpoint: Checkpoint, context: int, precision: str) -> Parts:
    parts = Parts(_skeleton(checkpoint, checkpoint.config), {layout.CONTEXT: context})
    settings = checkpoint.config.to_dict() | checkpoint.generation_settings()
    parts.constants[layout.START_TOKENS] = encoders.start_tokens(settings)
    spectrogram = None
    if parts.model.main_input_name != "input_ids":
        parts.settings[layout.SPEECH] = speech = encoders.speech_settings(
            checkpoint.feature_extractor(), settings
        )
        spectrogram = (1, len(speech["mel_filters"]), speech["frames"])
    encoder = encoders.record(parts.model, spectrogram, context, precision, parts.data)
    caller = encoders.DecoderCaller(parts.model, encoder.graph)
    parts.add_decoder(forward.record(caller, context, precision), context)
    parts.methods[layout.ENCODE] = encoder
    return parts


def _vision_language(checkpoint: Checkpoint, kind: Any, context: int, precision: str) -> Parts:
    processor = checkpoint.processor()
    parts = _decoder_only(checkpoint, kind, context, precision)
    parts.processor = processor
    is_plain = layout.STEP in parts.methods and layout.SHORT_CONTEXT not in parts.constants
    recorded = pictures.record(parts.model, processor, is_plain, context, precision)
    parts.data |= recorded.data
    parts.settings[layout.VISION] = recorded.settings
    parts.add_step(layout.STEP_PICTURES, recorded.step)
    parts.methods[layout.ENCODE_PICTURE] = recorded.tower
    return parts
