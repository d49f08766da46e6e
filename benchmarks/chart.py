"""This draws the chart of docs/performance.md from the ratios that the CPU benchmark saved.

python -m benchmarks.cpu row-major --json out/cpu.json
python -m benchmarks.chart out/cpu.json docs/performance.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ratios", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    rows = json.loads(options.ratios.read_text())
    ratios = {label: min(row["PyTorch"], row["ONNX Runtime"]) for label, row in rows.items()}
    labels = sorted(ratios, key=ratios.__getitem__)

    figure = Figure(figsize=(9, 0.28 * len(labels) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, [ratios[label] for label in labels], color="#3452d0")
    axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.axvline(1, color="#e0a010")
    axes.set_xlabel("speed over the faster of PyTorch and ONNX Runtime (float32, one thread)")
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
