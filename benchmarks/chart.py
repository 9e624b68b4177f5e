"""Draws the JSON of the main table as an SVG bar chart."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.summary import MODELS, PEERS, best_ms

SERIES = [
    ("etwgpu on Dawn", ("dawn",), "#1f6feb"),
    ("etwgpu on wgpu", ("wgpu", "etwgpu"), "#8cb8f7"),
    ("PyTorch, CUDA graphs", PEERS["vs graphs"], "#57606a"),
    ("ONNX Runtime WebGPU, best mode", PEERS["vs ORT"], "#e08a1e"),
]
LABELS = 160
PANEL = 340
BARS = 250
BAR = 13
ROW = 68
TOP = 96


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def draw(report: dict[str, Any]) -> str:
    # Int8 has no peer.
    panels = {precision: rows for precision, rows in report["results"].items() if precision != "int8"}
    models = [model for model in MODELS if any(model in rows for rows in panels.values())]
    measured = {runner for rows in panels.values() for row in rows.values() for runner in row}
    series = [(title, runners, colour) for title, runners, colour in SERIES if measured & set(runners)]
    width = LABELS + PANEL * max(2, len(panels))
    height = TOP + ROW * len(models)
    parts = [
        box(0, 0, width, height, "#fff"),
        text(12, 24, "Time per call, host input to host output. Shorter is better.", 'font-size="15"'),
        text(12, 42, f"{report['adapter']}. Each group is scaled to its slowest bar.", 'fill="#57606a"'),
    ]
    left = 12.0
    for title, _, colour in series:
        parts += [box(left, 53, 11, 11, colour), text(left + 16, 63, title)]
        left += 40 + 6.5 * len(title)
    for index, model in enumerate(models):
        parts.append(
            text(LABELS - 10, TOP + index * ROW + 7 * len(series) + 4, MODELS[model], 'text-anchor="end"')
        )
    for panel, (precision, rows) in enumerate(panels.items()):
        left = LABELS + panel * PANEL
        parts.append(text(left, TOP - 8, precision, 'font-weight="bold"'))
        for index, model in enumerate(models):
            times = [(best_ms(rows.get(model, {}), *runners), colour) for _, runners, colour in series]
            times = [(ms, colour) for ms, colour in times if not math.isnan(ms)]
            for slot, (ms, colour) in enumerate(times):
                top = TOP + index * ROW + slot * (BAR + 1)
                length = BARS * ms / max(times)[0]
                parts.append(box(left, top, length, BAR, colour))
                parts.append(text(left + length + 5, top + 11, f"{ms:.2f} ms"))
    frame = f'viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("json", type=Path, help="written by python -m benchmarks --json")
    options.add_argument("svg", type=Path)
    args = options.parse_args()
    args.svg.write_text(draw(json.loads(args.json.read_text())))


if __name__ == "__main__":
    main()
