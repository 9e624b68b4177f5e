"""The requests and replies of the audio routes."""

import html
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Message

from etwgpu.errors import InputError
from etwgpu.llm.media.inputs import NamedBytes
from etwgpu.llm.speech import Segment, Transcript
from etwgpu.llm.text import LanguageModel

_MAX_FIELDS = 32


class SpeechRequest(BaseModel):
    """A form's values are all text, so they are converted."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)

    file: NamedBytes
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(0.0, le=1)
    granularity: Literal["segment"] = Field("segment", alias="timestamp_granularities[]")
    stream: Literal["false"] = "false"

    def transcript(self, model: LanguageModel, task: str) -> Transcript:
        return model.generate(
            self.prompt,
            audio=self.file,
            language=self.language or None,
            task=task,
            timestamps=self.response_format not in ("json", "text"),
            temperature=self.temperature,
            top_k=0,
        )


async def form_of(http: HttpRequest, body: bytes) -> dict[str, Any]:
    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    try:
        async with HttpRequest(http.scope, receive).form(max_files=1, max_fields=_MAX_FIELDS) as form:
            return {
                name: NamedBytes(await value.read(), value.filename)
                if isinstance(value, UploadFile)
                else value
                for name, value in form.items()
            }
    except ValueError as error:
        raise InputError(f"The body is no valid form: {error}") from error


def response(form: str, transcript: Transcript, task: str) -> Response:
    text = transcript.text.strip()
    if form == "text":
        return PlainTextResponse(text + "\n")
    if form in ("srt", "vtt"):
        cues = [_cue(number, segment, form) for number, segment in enumerate(transcript.segments, 1)]
        return PlainTextResponse("\n".join(cues if form == "srt" else ["WEBVTT\n", *cues]))
    content: dict[str, Any] = {
        "text": text,
        "usage": {"type": "duration", "seconds": round(transcript.duration)},
    }
    if form == "verbose_json":
        segments = [{"id": number, **segment._asdict()} for number, segment in enumerate(transcript.segments)]
        content |= {
            "task": task,
            "language": transcript.language,
            "duration": transcript.duration,
            "segments": segments,
        }
    return JSONResponse(content)


def _cue(number: int, segment: Segment, form: str) -> str:
    def clock(time: float) -> str:
        seconds, thousandths = divmod(round(1000 * time), 1000)
        mark = "," if form == "srt" else "."
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{mark}{thousandths:03}"

    line = " ".join(segment.text.split())
    text = html.escape(line, quote=False) if form == "vtt" else line
    return f"{number}\n{clock(segment.start)} --> {clock(segment.end)}\n{text}\n"
