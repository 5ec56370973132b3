"""Draws docs/speed.svg from the tables in docs/performance.md.

python -m benchmarks.chart
"""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
# Each panel's bars: a label, and the row and column of its figure.
PANELS = {
    "Decode, batch 1": [
        ("zoo, int4", "`int4`", 1),
        ("zoo, int8", "`int8`", 1),
        ("zoo", "Decode, batch 1", 1),
        ("vLLM, FP8", "Decode, batch 1", 3),
    ],
    "Decode, many rows": [("zoo, 256", "Decode, batch 256", 1), ("vLLM, 200", "Decode, batch 256", 3)],
    "Prefill": [
        ("zoo", "Prefill of 4,096 tokens", 1),
        ("zoo, kernels off", "Prefill of 4,096 tokens", 2),
        ("vLLM", "Prefill of 4,096 tokens", 3),
    ],
}


def figure_in(page: str, row: str, column: int) -> int:
    """The cell's first number, after any label that ends in a colon."""
    line = next(line for line in page.splitlines() if line.startswith(f"| {row} |"))
    cell = line.split("|")[1 + column].rpartition(":")[2]
    return int(re.findall(r"\d[\d,]*", cell)[0].replace(",", ""))


def draw(page: str, target: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    chart = Figure(figsize=(10, 2.3), layout="constrained")
    for axes, (title, bars) in zip(chart.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        labels, rates = [bar[0] for bar in bars], [figure_in(page, *bar[1:]) for bar in bars]
        colours = ["#9a9a9a" if "vLLM" in one else "#9dbde0" if "off" in one else "#2a6fbb" for one in labels]
        axes.bar_label(axes.barh(labels, rates, color=colours), fmt="{:,.0f}", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.3 * max(rates)), ylim=(3.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    chart.supxlabel(
        "Tokens a second: Qwen3.5-35B-A3B on one H200, bfloat16 unless named. vLLM's are published, not reproduced.",
        size="medium",
    )
    # Without a date or random ids, the file changes only when a figure does.
    with matplotlib.rc_context({"svg.hashsalt": "zoo", "svg.fonttype": "none"}):
        chart.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    draw((DOCS / "performance.md").read_text(), DOCS / "speed.svg")
