"""Draws the README's chart from a run's --benchmark-json file. Needs matplotlib.

Usage: python -m tests.benchmarks.chart RUN.json docs/speed.svg
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot, rcParams

from tests.benchmarks.workloads import SUITE

FORMS = {
    "with": ("with tuned()", "#9ecae1"),
    "decorator": ("@tuned", "#3182bd"),
    "graph": ("@tuned(graph=True, keep_strides=False)", "#e6550d"),
    "compiled": ("@tuned(compile=True, graph=True, keep_strides=False)", "#a63603"),
    "compile": ("torch.compile", "#969696"),
}
_BLANK = {"facecolor": "white", "linewidth": 0, "pad": 0}  # behind a label, so that the line at 1 does not cross it


def draw(run, out):
    speed_ups = defaultdict(dict)
    for figures in (benchmark["extra_info"] for benchmark in run["benchmarks"]):
        for form in FORMS.keys() & figures.keys():
            speed_ups[form][figures["row"]] = figures[form]
    forms = [form for form in FORMS if form in speed_ups]
    models = [model for model in SUITE if model in speed_ups[forms[0]]]
    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(12, 4), layout="constrained")
    width = 0.84 / len(forms)
    for place, form in enumerate(forms):
        at = [models.index(model) + (place - (len(forms) - 1) / 2) * width for model in speed_ups[form]]
        bars = axes.bar(at, speed_ups[form].values(), width, label=FORMS[form][0], color=FORMS[form][1])
        axes.bar_label(bars, fmt="%.2f", fontsize=9, rotation=90, padding=3, bbox=_BLANK)
    axes.axhline(1, color="black", linewidth=0.6, zorder=0)
    axes.margins(0.01, 0.14)
    axes.set_xticks(range(len(models)), models)
    axes.set(ylabel="speed-up over stock", title=run["machine_info"]["gpu"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
