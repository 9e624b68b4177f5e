"""`etwgpu serve` in a process of its own, and what any model must do for OpenAI's client."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request
from typing import NamedTuple

import jsonschema
import openai
import pytest

KEY = "sesame"
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {"type": "string", "maxLength": 8}
PARAMETERS = {"properties": {"city": {"$ref": "#/$defs/city"}}, "$defs": {"city": CITY}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": PARAMETERS | {"additionalProperties": False}},
    },
    {"type": "function", "function": {"name": "time"}},
]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": CITY,
        "sky": {"enum": ["clear", 'sérieux "gris"']},
        "hours": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 23}, "maxItems": 2},
    },
    "required": ["city", "sky", "hours"],
    "additionalProperties": False,
}


class Server(NamedTuple):
    url: str
    pid: int
    client: openai.OpenAI

    def chat(self, messages=QUESTION, **options):
        return self.client.chat.completions.create(
            model="m", messages=messages, **{"temperature": 0} | options
        )

    def health(self):
        with urllib.request.urlopen(self.url.replace("/v1", "/health")) as response:
            return json.load(response)

    def wait_for(self, **counts):
        deadline = time.monotonic() + 60
        while not counts.items() <= (health := self.health()).items():
            assert time.monotonic() < deadline, health
            time.sleep(0.005)

    def wait_until_all_is_free(self):
        self.wait_for(running=0, waiting=0, free_blocks=self.health()["blocks"])


@contextlib.contextmanager
def serving(model, *options):
    command = [sys.executable, "-m", "etwgpu", "serve", model, "--port", 0, "--name", "m", "--api-key", KEY]
    with subprocess.Popen(list(map(str, [*command, *options])), stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
                yield Server(url, process.pid, client)
        finally:
            process.terminate()


def check_streams_stops_and_logprobs(server):
    whole = server.chat(max_tokens=8, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    text, tokens = choice.message.content, choice.logprobs.content
    assert choice.finish_reason == "length" and whole.usage.completion_tokens == len(tokens) == 8
    assert text == b"".join(bytes(token.bytes) for token in tokens).decode()
    assert all(t.logprob == t.top_logprobs[0].logprob >= t.top_logprobs[1].logprob for t in tokens)

    options = {"max_completion_tokens": 8, "logprobs": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.chat(stream=True, **options)
    parts = [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == "assistant" and "".join(part.delta.content or "" for part in parts) == text
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    streamed = [token.logprob for part in parts if part.logprobs for token in part.logprobs.content]
    assert streamed == pytest.approx([token.logprob for token in tokens], abs=1e-3)
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1

    stop = text[4:8]
    (stopped,) = server.chat(stop=["never", stop], max_tokens=40).choices
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(stop)[0], "stop")
    pieces = [chunk.choices[0].delta.content or "" for chunk in server.chat(stop=stop, stream=True)]
    assert "".join(pieces) == stopped.message.content


def check_a_tool_call_with_its_result(server):
    (choice,) = server.chat(
        tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
    with server.client.chat.completions.stream(
        model="m", messages=QUESTION, tools=TOOLS, tool_choice="required"
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.name in ("weather", "time")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 25 degrees."}
    (final,) = server.chat(
        [*QUESTION, choice.message, result], tools=TOOLS, tool_choice="none", max_tokens=12
    ).choices
    assert final.message.content and not final.message.tool_calls


def check_answers_fit_a_schema(server, count):
    wanted = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    choices = server.chat(response_format=wanted, temperature=1.5, n=count, seed=0).choices
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"
    assert len({choice.message.content for choice in choices}) > count // 2
