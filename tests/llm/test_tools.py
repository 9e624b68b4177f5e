"""Tool calls in the dialects of chat templates, and text that is held back."""

import pytest

from etwgpu import InputError
from etwgpu.llm.answer import Answer
from etwgpu.llm.chat_template import compiled
from etwgpu.llm.engine.sequence import Sequence, Token
from etwgpu.llm.tools import Dialect, Toolbox, dialect_of

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
FRAME = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}<end>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


def template(call):
    render = compiled(FRAME.replace("CALL", call)).render
    return lambda messages, **options: render({"add_generation_prompt": True, **options}, messages=messages)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("<think>\n</think>\n<call>\n{{ c.function | tojson }}</call>", Dialect("<call>\n", is_native=True)),
        ("[CALLS] [{{ c.function | tojson }}]", Dialect("[CALLS] [", is_native=True)),
        (
            "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}",
            Dialect("", "name", "parameters", True),
        ),
        ("<function={{ c.function.name }}>{{ c.function.arguments | tojson }}", Dialect()),
        ("", Dialect()),
    ],
)
def test_a_templates_dialect_is_read_off_it(call, expected):
    assert dialect_of(template(call)) == expected


def read(text, stops=(), dialect=None):
    """An answer of a token for each character, and the pieces in which it came."""
    sequence = Sequence([0])
    answer = Answer(None, sequence, chr, list(stops), dialect and Toolbox(TOOLS, "auto", dialect))
    pieces = []
    for character in text:
        sequence.output.append(Token(ord(character)))
        pieces.append("" if answer.is_complete else answer.read())
    sequence.speed.stop = sequence.speed.stop or "end of text"
    pieces.append("" if answer.is_complete else answer.read())
    assert "".join(pieces) == answer.text
    return answer, [piece for piece in pieces if piece]


def test_text_is_held_back_only_while_it_may_become_a_stop_string():
    answer, pieces = read("xaab ababc!", ["abc", "!"])
    assert (
        pieces == ["x", "a", "ab ", "ab"] and answer.speed.stop == "stop string" and len(answer.tokens) == 10
    )
    assert read("xab", ["abc"])[1] == ["x", "ab"]


CALL = '{"name": "add", "arguments": {"a": "}"}}'


@pytest.mark.parametrize(
    ("opening", "text", "shown", "count"),
    [
        ("<call>\n", f"Well. <call>\n{CALL}\n</call>\n<call>{CALL}</call>", "Well. ", 2),
        ("[CALLS] [", f"[CALLS][{CALL}, {CALL}]", "", 2),
        ("", f" {CALL}", " ", 1),
        ("", f"Write {CALL}", None, 0),
        ("", '{"name": "Ann"}', None, 0),
        ("<call>", f"<call>{CALL[:-1]}", None, 0),
    ],
)
def test_calls_are_no_part_of_the_text_and_anything_else_is(opening, text, shown, count):
    answer, _ = read(text, dialect=Dialect(opening))
    assert answer.text == (text if shown is None else shown)
    assert answer.tool_calls == [("add", {"a": "}"})] * count


def test_a_template_without_tools_gets_them_as_text():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ]
    system, asked, told = Toolbox(TOOLS, None, Dialect()).conversation(messages)
    assert system["role"] == "system" and "Adds." in system["content"]
    assert '<tool_call>\n{"name": "add", "arguments": {"a": 1}}' in asked["content"]
    assert told == {"role": "user", "content": "<tool_response>\n2\n</tool_response>"}
    call["function"]["arguments"] = "{"
    with pytest.raises(InputError, match="not JSON"):
        Toolbox(TOOLS, None, Dialect()).conversation(messages)
