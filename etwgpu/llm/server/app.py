"""The routes."""

import asyncio
import contextlib
import hmac
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import pydantic
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from etwgpu.errors import InputError
from etwgpu.llm.server import speech
from etwgpu.llm.server.replies import ChatReply, CompletionReply, Json, Reply
from etwgpu.llm.server.requests import ChatRequest, CompletionRequest, Request
from etwgpu.llm.server.worker import Worker
from etwgpu.llm.text import LanguageModel

R = TypeVar("R", bound=Request)
T = TypeVar("T")

MAX_BODY_BYTES = 4 << 20
# For a model that takes images or audio.
MAX_MEDIA_BYTES = 32 << 20
DEFAULT_QUEUE = 256
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class _Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = {429: "rate_limit_error"}.get(
            status, "invalid_request_error" if status < 500 else "server_error"
        )
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def application(
    model: LanguageModel, name: str, api_key: str | None = None, max_queue: int = DEFAULT_QUEUE
) -> Starlette:
    """The ASGI application of a model, whose shaders it compiles first.

    Requests name it as `name`. Beyond the sequences that run, `max_queue` may wait.
    """
    server = _Server(model, name, api_key, max_queue)
    routes = [
        Route("/health", server.health),
        Route("/v1/models", server.models),
        Route("/v1/models/{name:path}", server.one_model),
        Route("/v1/chat/completions", server.chat, methods=["POST"]),
        Route("/v1/completions", server.complete, methods=["POST"]),
        Route("/v1/audio/transcriptions", partial(server.transcribe, "transcribe"), methods=["POST"]),
        Route("/v1/audio/translations", partial(server.transcribe, "translate"), methods=["POST"]),
    ]
    handlers = dict.fromkeys((_Refusal, HTTPException, InputError, ClientDisconnect, Exception), _on_error)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=server.lifespan)


class _Server:
    def __init__(self, model: LanguageModel, name: str, api_key: str | None, max_queue: int) -> None:
        self.model = model
        self.name = name
        self.api_key = api_key
        self.engine = model.engine
        self.capacity = self.engine.model.limits.sequences + max_queue
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "etwgpu"}
        self.most_bytes = MAX_MEDIA_BYTES if model.takes_images or model.takes_audio else MAX_BODY_BYTES
        self.engine.warm_up()
        self.worker = Worker(self.engine)

    @contextlib.asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        self.worker.close()

    async def health(self, http: HttpRequest) -> Response:
        scheduler = self.engine.scheduler
        counts = {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "blocks": scheduler.cache.blocks,
            "free_blocks": scheduler.cache.free_blocks,
        }
        is_well = self.worker.is_alive
        return _json({"status": "ok" if is_well else "failed", **counts}, 200 if is_well else 503)

    async def models(self, http: HttpRequest) -> Response:
        self._authorize(http)
        return _json({"object": "list", "data": [self.card]})

    async def one_model(self, http: HttpRequest) -> Response:
        self._authorize(http)
        self._require_model(http.path_params["name"])
        return _json(self.card)

    async def chat(self, http: HttpRequest) -> Response:
        def prepare(request: ChatRequest) -> Reply:
            messages = [message.plain() for message in request.messages]
            answers = [self.model.generate(messages, **request.options(n)) for n in range(request.n)]
            return ChatReply(request, answers, self.name, self._bytes_for(request.logprobs))

        return await self._serve(http, ChatRequest, prepare)

    async def complete(self, http: HttpRequest) -> Response:
        def prepare(request: CompletionRequest) -> Reply:
            answers = [
                self.model.complete(prompt, **request.options(n))
                for prompt in request.prompts
                for n in range(request.n)
            ]
            return CompletionReply(
                request, answers, self.name, self._bytes_for(request.logprobs is not None or request.echo)
            )

        return await self._serve(http, CompletionRequest, prepare)

    async def transcribe(self, task: str, http: HttpRequest) -> Response:
        self._authorize(http)
        self._require_room(1)
        with self.worker.counting(1):
            fields = await speech.form_of(http, await _body(http, self.most_bytes))
            request = _validated(speech.SpeechRequest.model_validate, fields)
            self._require_model(request.model or self.name)
            transcript = await run_in_threadpool(request.transcript, self.model, task)
            departure = asyncio.create_task(_departure(http.receive))
            departure.add_done_callback(lambda _: transcript.close())
            try:
                await run_in_threadpool(list, transcript)
            finally:
                departure.cancel()
        return speech.response(request.response_format, transcript, task)

    async def _serve(self, http: HttpRequest, kind: type[R], prepare: Callable[[R], Reply]) -> Response:
        self._authorize(http)
        self._require_room(1)
        body = await _body(http, self.most_bytes)

        def parse() -> Reply:
            request = _validated(kind.model_validate_json, body)
            self._require_model(request.model or self.name)
            return prepare(request)

        # A long prompt or a large schema must not hold up the streams of others.
        reply = await run_in_threadpool(parse)
        self._require_room(len(reply.answers))
        return _Generating(reply, self.worker)

    def _bytes_for(self, is_needed: bool) -> Callable[[int], bytes]:
        return self.model.vocabulary.bytes_of if is_needed else bytes

    def _authorize(self, http: HttpRequest) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if self.api_key is not None and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self.api_key.encode())
        ):
            raise _Refusal(401, "The API key is missing or wrong.", "invalid_api_key")

    def _require_model(self, name: str) -> None:
        if name != self.name:
            raise _Refusal(404, f"This server has only the model {self.name}.", "model_not_found", "model")

    def _require_room(self, count: int) -> None:
        if self.worker.load + count > self.capacity:
            raise _Refusal(
                429, f"The queue is full, at {self.capacity} answers. Try again soon.", "queue_full"
            )


class _Generating(Response):
    """Runs a reply's answers until they end or the client leaves."""

    def __init__(self, reply: Reply, worker: Worker) -> None:
        super().__init__()
        self._reply = reply
        self._worker = worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._worker.running(self._reply.answers) as news:
            answering = (
                self._stream(news, send)
                if self._reply.request.stream
                else self._whole(news, scope, receive, send)
            )
            tasks = [asyncio.create_task(answering), asyncio.create_task(_departure(receive))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            for task in done:
                task.result()

    async def _updates(self, news: asyncio.Event) -> AsyncIterator[None]:
        while not all(answer.is_complete for answer in self._reply.answers):
            await news.wait()
            news.clear()
            yield

    async def _whole(self, news: asyncio.Event, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._updates(news):
            for answer in self._reply.answers:
                if not answer.is_complete:
                    answer.read()
        await _json(self._reply.whole())(scope, receive, send)

    async def _stream(self, news: asyncio.Event, send: Send) -> None:
        async def events(chunks: Iterable[Json]) -> None:
            if text := "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await events(self._reply.first_chunks())
            async for _ in self._updates(news):
                await events(self._reply.next_chunks())
            await events(self._reply.last_chunks())
        except Exception as error:
            if not isinstance(error, InputError):
                logging.getLogger("etwgpu").exception("A stream failed.")
            await events([_as_refusal(error).body])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _body(http: HttpRequest, most: int) -> bytes:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > most:
            raise _Refusal(413, f"The body is larger than {most >> 20} MiB.", "request_too_large")
    return bytes(body)


def _validated(validate: Callable[[Any], T], body: Any) -> T:
    try:
        return validate(body)
    except pydantic.ValidationError as error:
        # Of a union's members, the one that came furthest says the most.
        found = max(error.errors(include_input=False)[:8], key=lambda each: len(each["loc"]))
        place = ".".join(str(part) for part in found["loc"] if "[" not in str(part))[:100]
        reason = "there is no such option" if found["type"] == "extra_forbidden" else found["msg"]
        raise _Refusal(400, f"{place or 'The body'}: {reason}.", param=place or None) from None


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _as_refusal(error: Exception) -> _Refusal:
    if isinstance(error, _Refusal):
        return error
    if isinstance(error, HTTPException):
        return _Refusal(error.status_code, f"{error.detail}.")
    return _Refusal(400 if isinstance(error, InputError | ClientDisconnect) else 500, str(error))


async def _on_error(http: HttpRequest, error: Exception) -> Response:
    refusal = _as_refusal(error)
    return _json(refusal.body, refusal.status)
