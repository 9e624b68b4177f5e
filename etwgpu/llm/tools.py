"""Tool calls, in OpenAI's terms on one side and in the model's on the other."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from etwgpu.errors import InputError
from etwgpu.llm import grammar

Message: TypeAlias = Mapping[str, Any]

MAX_TOOLS = 128
_NAME = re.compile(r"[\w.-]{1,64}")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Dialect(NamedTuple):
    """A call is `opening`, and then a JSON object with the tool's name and its arguments under these keys.

    Unless it `is_native`, the chat template knows nothing of it, and a system message explains it.
    """

    opening: str = "<tool_call>\n"
    name_key: str = "name"
    arguments_key: str = "arguments"
    is_native: bool = False

    @property
    def marker(self) -> str:
        """Without what may vary. If it is empty, only a whole answer can be a call."""
        return self.opening.rstrip("[ \n")


def dialect_of(render: Callable[..., str]) -> Dialect:
    """Reads it off the chat template, by rendering a call."""
    question = {"role": "user", "content": "probe_question"}
    function = {"name": "probe_name", "arguments": {"probe_key": 1}}
    reply = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a" * 9, "type": "function", "function": function}],
    }
    schema = {"type": "object", "properties": {"probe_key": {"type": "integer", "description": ""}}}
    described = {"name": "probe_name", "description": "probe_description", "parameters": schema}
    tools = [{"type": "function", "function": described}]
    with contextlib.suppress(InputError):
        prompt = render([question], tools=tools)
        whole = render([question, reply], tools=tools, add_generation_prompt=False)
        shared = next((n for n, (a, b) in enumerate(zip(prompt, whole)) if a != b), len(prompt))
        for start, call in _objects(text := whole[shared:]):
            keys = [key for value in function.values() for key in call if call[key] == value]
            if len(keys) == 2 and "probe_description" in prompt:
                # Earlier lines, such as an empty thought, come before any answer.
                before = text[:start]
                return Dialect(before[before.rstrip().rfind("\n") + 1 :].lstrip(), keys[0], keys[1], True)
    return Dialect()


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The outermost JSON objects in a text, each with its place."""
    place = 0
    while (start := text.find("{", place)) >= 0:
        try:
            found, place = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            place = start + 1
        else:
            yield start, found


class Toolbox:
    """The tools of one request. `choice` is OpenAI's `tool_choice`."""

    def __init__(self, tools: Any, choice: Any, dialect: Dialect) -> None:
        if not isinstance(tools, Sequence) or isinstance(tools, str) or len(tools) > MAX_TOOLS:
            raise InputError(f"tools must be a list of at most {MAX_TOOLS}.")
        self.tools = list(tools)
        self.dialect = dialect
        functions = {function["name"]: function for function in map(_function, tools)}
        self.is_required = choice not in (None, "auto", "none")
        if choice == "none":
            functions = {}
        elif isinstance(choice, Mapping):
            name = _function(choice)["name"]
            if name not in functions:
                raise InputError(f"tool_choice names {name}, which is not among the tools.")
            functions = {name: functions[name]}
        elif self.is_required and (choice != "required" or not functions):
            raise InputError('tool_choice must be "none", "auto", or with tools "required" or one of them.')
        # Those that the answer may call.
        self.functions = functions

    def conversation(self, messages: Sequence[Message]) -> list[Message]:
        """As the chat template takes it."""
        parsed = [_with_parsed_arguments(message) for message in messages]
        if self.dialect.is_native:
            return parsed
        plain = list(map(self._as_text, parsed))
        if not self.functions:
            return plain
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in self.functions.values())
        example = self._call_as_text("NAME", {"ARGUMENT": "VALUE"})
        note = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"
        if plain[0].get("role") == "system":
            return [{"role": "system", "content": f"{plain[0].get('content')}\n\n{note}"}, *plain[1:]]
        return [{"role": "system", "content": note}, *plain]

    def grammar(self, opening: Sequence[int] = (), otherwise: str = "") -> str:
        """Of one call that begins with these tokens, or of what the grammar `otherwise` allows."""
        calls = " | ".join(f"call{n}" for n in range(len(self.functions)))
        call = " ".join([*(f"<[{token}]>" for token in opening), f"({calls})"])
        rules = (
            [f"start: {call} | other", otherwise.replace("start", "other", 1)]
            if otherwise
            else [f"start: {call}"]
        )
        for n, (name, function) in enumerate(self.functions.items()):
            head = json.dumps({self.dialect.name_key: name, self.dialect.arguments_key: 0}).removesuffix("0}")
            schema = function.get("parameters") or {"additionalProperties": False}
            if isinstance(schema, Mapping):
                schema = {**schema, "type": "object"}
            rules.append(f'call{n}: {json.dumps(head)} arguments{n} "}}"')
            rules.append(f"arguments{n}: {grammar.json_rule(schema, f'The parameters of {name}')}")
        return "\n".join(rules)

    def calls_in(self, text: str) -> list[ToolCall]:
        found = [
            (call.get(self.dialect.name_key), call.get(self.dialect.arguments_key, {}))
            for _, call in _objects(text)
        ]
        return [
            ToolCall(name, arguments)
            for name, arguments in found
            if isinstance(name, str) and name in self.functions and isinstance(arguments, dict)
        ]

    def _as_text(self, message: Message) -> Message:
        content = message.get("content") or ""
        if message.get("role") == "tool":
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if not message.get("tool_calls"):
            return message
        functions = (call["function"] for call in message["tool_calls"])
        parts = [content, *(self._call_as_text(f["name"], f["arguments"]) for f in functions)]
        return {"role": "assistant", "content": "\n".join(filter(None, map(str, parts)))}

    def _call_as_text(self, name: str, arguments: Any) -> str:
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"{self.dialect.opening}{call}\n</tool_call>"


def _function(described: Any) -> Mapping[str, Any]:
    function = described.get("function") if isinstance(described, Mapping) else None
    if not isinstance(function, Mapping) or described.get("type", "function") != "function":
        raise InputError('A tool or a call of one must have the type "function", and a function.')
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise InputError("A function's name must be 1 to 64 letters, digits, dots, dashes and underscores.")
    return function


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI has a call's arguments as text, and chat templates as a mapping."""
    if not (calls := message.get("tool_calls")):
        return message
    if not isinstance(calls, Sequence):
        raise InputError("The tool_calls of a message must be a list.")
    parsed = []
    for call in calls:
        function = _function(call)
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"The arguments of a call of {function['name']} are not JSON: {error}."
            ) from error
        parsed.append({**call, "function": {**function, "arguments": arguments}})
    return {**message, "content": message.get("content") or "", "tool_calls": parsed}
