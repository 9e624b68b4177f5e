"""The WGSL files: a library of functions, and the kernel templates."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

_FOLDER = Path(__file__).parent
_CALL = re.compile(r"\b(\w+)\(")
_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
    line_statement_prefix="#",
    undefined=jinja2.StrictUndefined,
    optimized=False,
    auto_reload=False,
)


@cache
def library() -> dict[str, str]:
    """The text of every library function, by name."""
    text = "\n".join(path.read_text("utf-8") for path in sorted(_FOLDER.glob("functions/*.wgsl")))
    parts = re.split(r"^(?=fn )", re.sub(r"[ ]*//.*\n", "\n", text), flags=re.MULTILINE)
    return {part[3 : part.index("(")]: part.strip() for part in parts[1:]}


def called_by(text: str) -> list[str]:
    """The library functions that `text` needs, directly or not."""
    found: dict[str, str] = {}
    # An unrolled loop repeats its lines.
    pending = ["\n".join(dict.fromkeys(text.splitlines()))]
    while pending:
        for name in dict.fromkeys(_CALL.findall(pending.pop())):
            if name in library() and name not in found:
                found[name] = library()[name]
                pending.append(found[name])
    return list(found.values())


def render(template: str, **values: Any) -> str:
    """A file of `templates/`, filled in. Its lines that start with `#` are Jinja statements."""
    return _templates.get_template(template).render(**values)
