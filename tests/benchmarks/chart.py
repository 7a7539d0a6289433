"""Draw the speed-ups that `compare.py` printed. Needs matplotlib.

python compare.py | tee results.txt && python chart.py results.txt speed.png
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

summary = Path(sys.argv[1]).read_text().splitlines()[-1].partition(": ")[2]
speedups = {name: float(value) for name, value in map(str.split, summary.split(", "))}

figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
bars = axes.barh(list(speedups), [value - 1 for value in speedups.values()], left=1, color="#2a6fb0")
axes.bar_label(bars, [f"{value:.2f}" for value in speedups.values()], padding=3)
axes.axvline(2, color="#999999", linestyle=":", linewidth=1)
axes.set_xscale("log", base=2)
axes.xaxis.set_major_formatter("{x:g}")
axes.set_xlim(min(1, *speedups.values()), 1.6 * max(speedups.values()))
axes.set_xlabel("times faster than the faster of ONNX Runtime and OpenVINO")
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[2], dpi=110)
