"""Sets the runs of one set of queries in one chart of recall against steps.

python examples/steps_chart.py CHART.png TITLE K MLP_RUN PLAIN_RUN VOTE_RUN_FOR_1_STEP VOTE_RUN_FOR_2_STEPS

PLAIN_RUN must have K as its only one.
"""

import sys
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import cig_audit

MOST_STEPS = 8


def points(run: str, k: str, series: str) -> list[dict[str, Any]]:
    """Of one line in a run's figure `steps`."""
    found = cig_audit.figure_data(run, "steps")
    return [each for each in found if each["panel"].startswith(f"K = {k},") and each["series"].startswith(series)]


def main(file: str, title: str, k: str, mlp: str, plain: str, vote_for_one: str, vote_for_two: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="Change to the picture, in steps of 1/255", ylabel=f"Recall@{k}")
    certified = {
        "mlp, certified": (points(mlp, k, "certified, deterministic"), "#0072B2"),
        "vote with σ for 1 step, certified": (points(vote_for_one, k, "certified, served"), "#009E73"),
        "vote with σ for 2 steps, certified": (points(vote_for_two, k, "certified, served"), "#CC79A7"),
    }
    for label, (line, colour) in certified.items():
        x, y, low, high = ([each[key] for each in line] for key in ("x", "y", "low", "high"))
        axes.step(x, y, where="pre", color=colour, label=label)
        axes.fill_between(x, low, high, step="pre", color=colour, alpha=0.08, linewidth=0)
    of_plain = [each for each in cig_audit.figure_data(plain, "summary") if each["series"].endswith("attacked")]
    attacked = {
        "mlp, attacked": (points(mlp, k, "served, attacked"), "#0072B2"),
        "plain, attacked": (of_plain, "#D55E00"),
    }
    for label, (line, colour) in attacked.items():
        axes.plot([each["x"] for each in line], [each["y"] for each in line], "o--", color=colour, label=label)
    axes.axhline(points(mlp, k, "text only")[0]["y"], color="#777777", linestyle=":", label="the text alone")
    axes.set(xlim=(-0.1, MOST_STEPS + 0.1), ylim=(-0.01, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2, fontsize=9)
    figure.savefig(file, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
