"""The README's chart: the headline ratios of one run, as bars."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure


class Bar(NamedTuple):
    """Where a ratio stands: its table, the cells that pick its row, and its column."""

    table: str
    cells: Sequence[str]
    column: str


BARS = {
    "AdamW, 4 small tensors\nvs torch fused": Bar("step", ["tiny, float32", "fresh"], "vs torch"),
    "AdamW, 1,000 tensors\nvs torch fused": Bar("step", ["many, float32", "fresh"], "vs torch"),
    "AdamW, GPT-2\nvs torch fused": Bar("step", ["gpt2, float32", "fresh"], "vs torch"),
    "bfloat16, masters and clip, GPT-2\nvs torch fused": Bar(
        "step", ["gpt2, bfloat16 + masters + clip", "fresh"], "vs torch"
    ),
    "RMSProp, GPT-2\nvs torch foreach": Bar("optimizers", ["gpt2", "RMSProp"], "vs torch"),
    "8-bit AdamW, GPT-2\nvs bitsandbytes": Bar("eight-bit", ["gpt2"], "vs bitsandbytes"),
    "whole static step, small MLP\nvs jax.jit": Bar(
        "models", ["MLP 64-128-128-10, batch 32", "static"], "ratio"
    ),
    "process start to first step\nvs torch": Bar("startup", [], "vs torch"),
}


def ratios(tables: Mapping[str, Sequence[Mapping[str, str]]]) -> dict[str, float]:
    """Return the ratio of each bar that was measured."""
    return {
        label: float(row[bar.column].partition("×")[0])
        for label, bar in BARS.items()
        for row in tables.get(bar.table, [])
        if set(bar.cells) <= set(row.values())
    }


def draw(found: Mapping[str, float], machine: str, path: Path) -> None:
    """Write the chart as an SVG file."""
    figure = Figure(figsize=(7.5, 0.9 + 0.48 * len(found)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(found), list(found.values()), height=0.6, color="#2a6fb0")
    axes.bar_label(bars, [f"{ratio:.3g}×" for ratio in found.values()], padding=4)
    axes.axvline(1, color="#555", linestyle="--", linewidth=1)
    axes.set_xlabel(f"times as fast as the peer (dashed: equal), on {machine}")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "dualopt"}):
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
