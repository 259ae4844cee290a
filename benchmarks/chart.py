"""Draw docs/speed.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ((?:1\.7b|8b)-\w+) \| ([\d.]+) \| ([\d.]+), ([\d.]+) \| [\d.]+ \| ([\d.]+) \|", re.MULTILINE)


def main() -> None:
    names, *columns = zip(*ROW.findall((DOCS / "performance.md").read_text()), strict=True)
    ours, first, second, floor = np.array(columns, float)
    peer, places = np.minimum(first, second), np.arange(len(names))
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.bar(places - 0.2, peer, 0.4, label="vLLM 0.26", color="#b0b7c3")
    bars = axes.bar(places + 0.2, ours, 0.4, label="rollout", color="#2563eb")
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in peer / ours], fontsize=8, padding=2)
    axes.hlines(floor, places - 0.4, places + 0.4, color="black", linewidth=1, label="hardware floor")
    axes.set(ylabel="seconds per rollout", title="Qwen3 shapes on one H100, bfloat16, with logprobs")
    axes.set_xticks(places, names, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rollout"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
