"""Draw the JSON of peers/compare.py as an SVG chart, on standard output."""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

Row = dict[str, Any]

COLUMNS = 3
PANEL, LABEL, BAR, LINE, MARGIN = 290, 66, 150, 19, 20
SYSTEMS = {"dbos": "DBOS", "huey": "Huey", "restate": "Restate", "temporal": "Temporal"}
STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}
WORKLOADS = {
    "mailbox": "Messages to one actor",
    "fleet": "Messages to 100 actors",
    "workflows": "Three-step workflows",
    "steps": "Activities in sequence",
    "fanout": "Activities all at once",
    "latency": "Spawn to result",
    "entities": "Calls to 64 entities",
    "cold": "Calls to entities not in memory",
    "payloads": "Workflows that pass 256 KB",
    "streams": "Streamed tokens",
    "jobs": "Jobs from blocking code",
}
# It paints its own background, because a page's theme need not be the system's.
STYLE = """
svg { --paper: #ffffff; --ink: #1f2328; --faint: #59636e; --ours: #0969da; --peer: #afb8c1 }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #9198a1; --ours: #4493f8; --peer: #59636e }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink) }
.store { font-size: 17px; font-weight: 600 }
.title { font-size: 13px; font-weight: 600 }
.faint { fill: var(--faint) }
.name { text-anchor: end }
.paper { fill: var(--paper) }
.ours { fill: var(--ours); font-weight: 600 }
.peer { fill: var(--peer) }
"""


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(content)}</text>'


def panel(row: Row, x: int, y: int) -> Iterator[str]:
    """Bars from zero on a linear scale, the best first."""
    medians, lower = row["medians"], row["workload"] == "latency"
    note = f"{row['unit']}, lower is better" if lower else row["unit"]
    if row["best"]:
        best = SYSTEMS.get(row["best"], row["best"])
        note += f" · {row['ratio']:.1f}x {'lower than ' * lower}{best}"
    yield text(x, y, WORKLOADS[row["workload"]], "title")
    yield text(x, y + 16, note, "faint")
    ranked = sorted(medians, key=medians.get, reverse=not lower)
    for place, system in enumerate(ranked + [each for each in row["sizes"] if each not in medians]):
        top, ours = y + 26 + place * LINE, "ours" if system == "perdure" else ""
        yield text(x + LABEL - 6, top + 11, SYSTEMS.get(system, system), f"name {ours}")
        if system not in medians:
            yield text(x + LABEL, top + 11, "no result", "faint")
            continue
        value = medians[system]
        width = max(1, BAR * value / max(medians.values()))
        shape = f'x="{x + LABEL}" y="{top}" width="{width:.1f}" height="14"'
        yield f'<rect {shape} class="{ours or "peer"}"/>'
        figure = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        yield text(x + LABEL + width + 5, top + 11, figure, ours)


def chart(rows: list[Row]) -> str:
    parts, y = [], MARGIN
    for store in dict.fromkeys(row["store"] for row in rows):
        parts.append(text(MARGIN, y + 14, f"perdure on {STORES[store]}", "store"))
        y += 26
        panels = [row for row in rows if row["store"] == store]
        for start in range(0, len(panels), COLUMNS):
            band = panels[start : start + COLUMNS]
            for column, row in enumerate(band):
                parts += panel(row, MARGIN + column * PANEL, y + 14)
            y += 54 + LINE * max(len(row["sizes"]) for row in band)
    width = 2 * MARGIN + COLUMNS * PANEL
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {y}" role="img">',
            "<title>perdure and its peers, by workload</title>",
            f"<style>{STYLE}</style>",
            '<rect width="100%" height="100%" rx="6" class="paper"/>',
            *parts,
            "</svg>",
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    print(chart(json.loads(parser.parse_args().figures.read_text())))
