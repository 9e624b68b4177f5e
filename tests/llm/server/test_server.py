"""The server with a small random model, through OpenAI's client and through bare HTTP."""

import contextlib
import http.client
import json
import random
import re
import socket
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest

from etwgpu import cli
from tests import gguf_files, serving
from tests.language_models import exported, greedy, random_model
from tests.serving import KEY, QUESTION, SCHEMA, TOOLS

CONTEXT = 4096
# The end token is out of the question, so that only the context ends such an answer.
ENDLESS = {"messages": QUESTION, "logit_bias": {"299": -100}}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The model, which prefers letters, its tokenizer and its export."""
    model = random_model("llama", num_hidden_layers=1, max_position_embeddings=CONTEXT)
    tokenizer = gguf_files.byte_tokenizer(300)
    model.lm_head.weight[[*range(94, 256), 299]] = 0
    folder = tmp_path_factory.mktemp("server") / "model"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer, exported(folder, CONTEXT, 128).parent


@pytest.fixture(scope="module")
def server(tiny):
    with serving.serving(tiny[2], "--max-sequences", 4, "--max-queue", 4) as running:
        yield running
        running.wait_until_all_is_free()


@contextlib.contextmanager
def sent(server, body, path="/chat/completions", method="POST", key=KEY):
    """The connection of a request, which is dropped at the end."""
    address = urllib.parse.urlsplit(server.url)
    with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=120)) as connection:
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request(method, address.path + path, data, {"Authorization": f"Bearer {key}"})
        yield connection


def refusal(server, *request, **options):
    with sent(server, *request, **options) as connection:
        response = connection.getresponse()
        error = json.load(response)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["message"]


def schema_of(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


BAD_OPTIONS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "Hi"}]}, "messages.0.role"),
    ({"messages": [{"role": "user"}]}, "no content"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
        "must be a data URL",
    ),
    ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, f"context holds {CONTEXT}"),
    ({"messages": [{"role": "user", "content": "x" * 3_000_000}]}, f"context holds {CONTEXT}"),
    ({"messages": [{"role": "assistant", "tool_calls": 5}]}, "must be a list"),
    ({"colour": "red"}, "colour: there is no such option"),
    ({"temperature": -1}, "temperature is -1"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens is 0"),
    ({"n": 1000}, "n:"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logit_bias": {"300": 1}}, "out of range"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"stop": [""]}, "stop must be"),
    ({"response_format": {"type": "xml"}}, "response_format"),
    (schema_of({"type": "thing"}), "schema cannot be enforced"),
    (schema_of({"type": "integer", "minimum": 2, "maximum": 1}), "schema cannot be enforced"),
    (schema_of({"$ref": "other.json"}), "schema cannot be enforced"),
    (schema_of("text"), "must be a JSON object"),
    ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "name must be"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not among the tools"),
]
BAD_BODIES = [
    b"",
    b"{",
    b"[]",
    b"\xff",
    b"[" * 100_000,
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
]


def test_it_listens_on_loopback_and_lists_its_model(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert (
        [model.id for model in server.client.models.list()]
        == [server.client.models.retrieve("m").id]
        == ["m"]
    )


def test_chat_and_completions_give_eagers_text(server, tiny):
    model, tokenizer, _ = tiny

    def eager(text):
        return tokenizer.decode(greedy(model, tokenizer.encode(text), 6))

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert server.chat(parts, max_tokens=6).choices[0].message.content == eager("<u>Hi<a>")
    options = {"model": "m", "temperature": 0, "max_tokens": 6}
    both = server.client.completions.create(prompt=["ab", "Rain"], echo=True, **options)
    assert [choice.text for choice in both.choices] == ["ab" + eager("ab"), "Rain" + eager("Rain")]
    chunks = server.client.completions.create(
        prompt=tokenizer.encode("ab"), stream=True, logprobs=1, **options
    )
    parts = [chunk.choices[0] for chunk in chunks]
    assert (
        "".join(part.text for part in parts)
        == "".join(t for p in parts for t in p.logprobs.tokens)
        == eager("ab")
    )


def test_streams_stops_and_logprobs(server):
    serving.check_streams_stops_and_logprobs(server)


def test_a_tool_call_with_its_result(server):
    serving.check_a_tool_call_with_its_result(server)


def test_answers_fit_a_schema_or_call_a_tool(server):
    serving.check_answers_fit_a_schema(server, 6)
    for start, is_call in (("<", True), ("{", False)):
        bias = {str(ord(start) - ord("!")): 100}
        (choice,) = server.chat(tools=TOOLS, logit_bias=bias, **schema_of(SCHEMA)).choices
        assert bool(choice.message.tool_calls) == is_call
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_bad_requests_are_named_and_disturb_no_other(server):
    expected = server.chat(max_tokens=150, extra_body=ENDLESS).choices[0].message.content
    chunks = server.chat(max_tokens=150, extra_body=ENDLESS, stream=True)
    for options, message in BAD_OPTIONS:
        status, said = refusal(server, {"messages": QUESTION} | options)
        assert status == 400 and message in said, said
    assert {refusal(server, body)[0] for body in BAD_BODIES} == {400}
    assert refusal(server, {"prompt": [300]}, "/completions")[0] == 400
    assert refusal(server, b" " * ((4 << 20) + 1))[0] == 413
    assert refusal(server, ENDLESS, key="wrong")[0] == refusal(server, b"", "/models", "GET", "é")[0] == 401
    assert refusal(server, ENDLESS | {"model": "other"})[0] == refusal(server, b"", "/files")[0] == 404
    assert refusal(server, b"", method="GET")[0] == 405
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_blocks(stream, server):
    with sent(server, ENDLESS | {"n": 8, "stream": stream, "temperature": 0}):
        server.wait_for(running=4, waiting=4)
        with pytest.raises(openai.RateLimitError):
            server.chat(max_tokens=1)
    # Those answers would go on for thousands of tokens.
    for _ in range(200):
        if (health := server.health())["running"] == 0:
            break
    assert health["running"] == 0 and health["free_blocks"] == health["blocks"]


def test_a_port_that_is_taken_is_named_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", "missing", "--port", str(taken.getsockname()[1])]) == 2
    assert "Cannot listen on port" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc").is_dir(), reason="It reads the server's memory from /proc.")
def test_2000_requests_from_32_clients_leave_every_block_free_and_memory_flat(tiny):
    model, tokenizer, folder = tiny
    texts = ["The rain " * (n % 13) + str(n) for n in range(100)]
    expected = [tokenizer.decode(greedy(model, tokenizer.encode(f"<u>{text}<a>"), 12)) for text in texts]

    def request(number):
        rng = random.Random(number)
        body = ENDLESS | {"messages": [{"role": "user", "content": texts[own := rng.randrange(100)]}]}
        if number % 10 == 3:
            bad = rng.choice([*BAD_BODIES, *(body | options for options, _ in BAD_OPTIONS)])
            assert refusal(server, bad)[0] == 400
        elif number % 10 == 7:
            with (
                sent(server, body | {"stream": True, "top_p": 0.9}) as connection,
                connection.getresponse() as response,
            ):
                assert response.status == 200 and all(response.readline() for _ in range(6))
        elif rng.random() < 0.5:
            assert server.chat(extra_body=body, max_tokens=12).choices[0].message.content == expected[own]
        else:
            chunks = server.chat(extra_body=body, max_tokens=12, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[own]

    sizes = []
    with serving.serving(folder, "--cache-mb", 1) as server, ThreadPoolExecutor(32) as clients:
        for first in range(0, 2000, 400):
            list(clients.map(request, range(first, first + 400)))
            server.wait_until_all_is_free()
            sizes.append(int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]))
    print("The server's memory after each 400 requests, in KiB:", sizes)
    assert sizes[-1] < 1.05 * sizes[1]
