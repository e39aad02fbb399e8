"""Draws the results that `compare.py --save` kept, as an SVG of ratios to llama.cpp.

python benchmarks/chart.py results.jsonl > docs/performance.svg
"""

import json
import sys
from pathlib import Path

from compare import ratio

PANELS = {
    "decode_tok_per_sec": "Decode",
    "prefill_tok_per_sec": "Prefill",
    "batch_tok_per_sec": "16 streams",
    "extract_records_per_sec": "Extraction",
}
COLOURS = {"int8": "#1f6f8b", "int4": "#d9822b", "16-bit": "#8a8f98"}
LEFT, TOP, PANEL, ROW = 100, 62, 185, 22


def draw(results: list[dict]) -> str:
    width, height = LEFT + PANEL * len(PANELS), TOP + ROW * len(results) + 16
    unit = (PANEL - 50) / max(ratio(result, figure) for result in results for figure in PANELS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" '
        f'font-size="12"><rect width="{width}" height="{height}" fill="white"/>',
        '<text x="12" y="22" font-size="14">Times as fast as llama.cpp (the dashed line is level)</text>',
    ]
    for row, result in enumerate(results):
        parts.append(f'<text x="12" y="{TOP + row * ROW + 13}">{result["model"]} {result["precision"]}</text>')
    for column, (figure, title) in enumerate(PANELS.items()):
        x = LEFT + column * PANEL
        parts.append(f'<text x="{x}" y="{TOP - 10}" font-weight="bold">{title}</text>')
        for row, result in enumerate(results):
            y, times = TOP + row * ROW, ratio(result, figure)
            colour = COLOURS[result["precision"]]
            parts.append(f'<rect x="{x}" y="{y}" width="{times * unit:.1f}" height="{ROW - 5}" fill="{colour}"/>')
            parts.append(f'<text x="{x + max(times, 1) * unit + 5:.1f}" y="{y + 13}">{times:.1f}×</text>')
        parts.append(f'<path d="M{x + unit:.1f} {TOP - 4}V{height - 16}" stroke="black" stroke-dasharray="3 2"/>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    saved = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
    print(draw([result for result in saved if PANELS.keys() <= result["pairs"][0][0].keys()]))
