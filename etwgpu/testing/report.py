"""A comparison as a page."""

import math
import os
from importlib import resources
from typing import Any

import jinja2

from etwgpu.serialization.files import replacing

# The plot's powers of ten. An error of zero lies on the lower edge.
LOWEST = -9
HIGHEST = 1


def save(comparison: Any, path: str | os.PathLike[str], title: str) -> None:
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        title=title, found=comparison, height=_height, powers=range(LOWEST, HIGHEST + 1)
    )
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))


def _height(error: float) -> float:
    """From 0 at the top of the plot to 1 at its bottom."""
    power = math.log10(min(max(error, 10.0**LOWEST), 10.0**HIGHEST))
    return (HIGHEST - power) / (HIGHEST - LOWEST)
