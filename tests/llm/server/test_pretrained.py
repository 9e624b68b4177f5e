"""The server with SmolLM2 in float32."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests import serving

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("rain", "a very old ferry and the fog on the water", "Python's generators", "Vulkane in Island")
TASKS = (
    "Explain {}.",
    "Write a poem about {}.",
    "List five facts about {}.",
    "Tell a long story about {}. " * 3,
)


@pytest.fixture(scope="module")
def server():
    with serving.serving(SMOL, "--context", 1024, "--cache-mb", 256) as running:
        yield running


def test_sixteen_requests_at_once_each_give_the_text_that_they_give_alone_and_that_eager_gives(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    chats = [[{"role": "user", "content": task.replace("{}", topic)}] for task in TASKS for topic in TOPICS]

    def served(chat):
        return server.chat(chat, max_tokens=24).choices[0].message.content

    @torch.no_grad()
    def eager(chat):
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=24, do_sample=False)[0, given["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    with ThreadPoolExecutor(len(chats)) as pool:
        at_once = list(pool.map(served, chats))
    assert at_once == list(map(served, chats)) == list(map(eager, chats))


def test_streams_stops_and_logprobs(server):
    serving.check_streams_stops_and_logprobs(server)


def test_a_tool_call_with_its_result(server):
    serving.check_a_tool_call_with_its_result(server)


def test_every_answer_fits_a_schema(server):
    serving.check_answers_fit_a_schema(server, 16)
