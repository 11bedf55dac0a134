"""The README's chart. `python -m benchmarks.chart` draws it from the tables of the docs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import tables

DOCS = Path(__file__).parents[1] / "docs"
Rows = Sequence[Mapping[str, str]]
_OURS, _THEIRS = "#2a6fb0", "#9aa3ad"


class Bar(NamedTuple):
    """A label, the column of its figure, and the cells or columns that only its row has."""

    label: str
    column: str
    marks: Sequence[str]
    color: str = _OURS


class Panel(NamedTuple):
    """Bars on one axis. Their figures are speed-ups if `unit` is "×"."""

    title: str
    axis: str
    unit: str
    bars: Sequence[Bar]


_SPEED_UP = "speed-up over the peer (dashed line: equal)"
_TINY, _MANY, _GPT2 = "tiny, float32", "many, float32", "gpt2, float32"
_MIXED, _BYTES = "gpt2, bfloat16 + masters + clip", "bytes per parameter"

CPU = Panel(
    "CPU: 2 cores of an AMD EPYC",
    _SPEED_UP,
    "×",
    [
        Bar("AdamW, 4 small tensors, vs torch fused", "vs torch", [_TINY, "fresh"]),
        Bar("AdamW, 1,000 tensors, vs torch fused", "vs torch", [_MANY, "fresh"]),
        Bar("AdamW, GPT-2, vs torch fused", "vs torch", [_GPT2, "fresh"]),
        Bar("mixed-precision AdamW, GPT-2, vs torch fused", "vs torch", [_MIXED, "fresh"]),
        Bar("RMSProp, GPT-2, vs torch foreach", "vs torch", ["gpt2", "RMSProp"]),
        Bar("8-bit AdamW, GPT-2, vs bitsandbytes", "vs bitsandbytes", ["gpt2"]),
        Bar(
            "whole training step, small MLP, vs jax.jit",
            "vs jax.jit",
            ["MLP 64-128-128-10, batch 32", "static"],
        ),
        Bar("start-up with cached kernels, vs torch", "vs torch", ["dualopt, first process"]),
    ],
)
GPU = Panel(
    "GPU: one step on an NVIDIA H200, at commit 9a1f536",
    _SPEED_UP,
    "×",
    [
        Bar("AdamW, 4 small tensors, vs torch fused", "vs peer", [_TINY]),
        Bar("AdamW, 1,000 tensors, vs torch fused", "vs peer", [_MANY]),
        Bar("AdamW, GPT-2, vs torch fused", "vs peer", [_GPT2]),
        Bar("mixed-precision AdamW, GPT-2, vs torch", "vs peer", [_MIXED]),
        Bar("8-bit AdamW, GPT-2, vs bitsandbytes", "vs peer", ["gpt2, 8-bit state"]),
    ],
)


def _set_up(label: str, row: str, color: str = _OURS) -> Bar:
    return Bar(label, _BYTES, [row, "held-out loss"], color)


MEMORY = Panel(
    "Memory: AdamW on SmolLM2-135M in bfloat16",
    "bytes per parameter for weights, gradients and state (less is better)",
    "",
    [
        _set_up("torch, float32 master weights", "torch, float32 masters", _THEIRS),
        _set_up("dualopt, 32-bit masters, 16-bit state", "32-bit master, 16 bits"),
        _set_up("dualopt, 24-bit masters, 8-bit state", "24-bit master, 8 bits"),
        _set_up(
            "the same, 4-bit first moment, step in backward",
            "24-bit master, 4 and 8 bits, in backward",
        ),
        _set_up("torch, no masters", "torch, plain bfloat16", _THEIRS),
        _set_up("bitsandbytes, no masters, 8-bit state", "bitsandbytes, 8 bits", _THEIRS),
        _set_up(
            "dualopt, no masters, 4-bit state, step in backward",
            "stochastic rounding, 4 bits, in backward",
        ),
    ],
)
PANELS = (CPU, GPU, MEMORY)


def documented() -> Rows:
    """Return the rows of the benchmarks' page."""
    return list(tables.read((DOCS / "benchmarks.md").read_text(encoding="utf-8")))


def figures(panel: Panel, rows: Rows) -> list[tuple[Bar, str]]:
    """Return each bar that the rows have a figure for, and that figure as it is written."""
    return [
        (bar, row[bar.column])
        for bar in panel.bars
        for row in rows
        if bar.column in row and set(bar.marks) <= {*row, *row.values()}
    ]


def _draw_panel(axes: Axes, panel: Panel, rows: Rows) -> None:
    found = figures(panel, rows)
    lengths = [float(text.removesuffix(panel.unit)) for _, text in found]
    labels, colors = [bar.label for bar, _ in found], [bar.color for bar, _ in found]
    bars = axes.barh(labels, lengths, height=0.65, color=colors)
    axes.bar_label(bars, [text for _, text in found], padding=4)
    if panel.unit == "×":
        axes.axvline(1, color="#555", linestyle="--", linewidth=1)
    axes.set_title(panel.title, loc="left", fontsize=10.5, fontweight="bold")
    axes.set_xlabel(panel.axis)
    axes.invert_yaxis()
    axes.margins(x=0.14)
    axes.spines[["top", "right"]].set_visible(False)


def draw(panels: Sequence[Panel], rows: Rows, path: Path) -> None:
    """Write the panels, one above the other, as an SVG file."""
    heights = [max(1, len(figures(panel, rows))) for panel in panels]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "dualopt", "font.size": 9}):
        size = (8.5, 0.95 * len(panels) + 0.24 * sum(heights))
        figure = Figure(figsize=size)
        figure.set_layout_engine("constrained", hspace=0.06)
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, panel in zip(grid.flat, panels, strict=True):
            _draw_panel(axes, panel, rows)
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(PANELS, documented(), DOCS / "speed.svg")
