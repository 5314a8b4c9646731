"""The report's charts, as SVG. A run has the same colour in all of them."""

import io
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nnunetv2_slender.comparison.leaderboard import Leaderboard
from nnunetv2_slender.comparison.scoring.evaluation import mean
from nnunetv2_slender.comparison.scoring.measures import MEASURES
from nnunetv2_slender.comparison.standings import Entry

# The first six are Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255", "#999933"]
_REFERENCE_COLOUR = "#6b7280"
_STYLE: dict[Any, Any] = {
    "font.size": 9.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "slender",
    "text.parse_math": False,  # names may hold $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "figure.constrained_layout.wspace": 0.06,
    "grid.color": "#eceef1",
}
_WIDTH = 11


def colour(board: Leaderboard, entry: Entry) -> str:
    others = list(board.against_reference)
    if entry not in others:
        return _REFERENCE_COLOUR if others else _COLOURS[0]
    return _COLOURS[others.index(entry) % len(_COLOURS)]


def _svg(draw: Callable[..., Figure | None]) -> Callable[..., bytes | None]:
    @wraps(draw)
    def rendered(*arguments: Any) -> bytes | None:
        # The user's own style, such as a dark one, is not this page's.
        with matplotlib.rc_context(), warnings.catch_warnings():
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(_STYLE)
            warnings.filterwarnings("ignore", "Glyph")  # The browser supplies the fonts.
            if (figure := draw(*arguments)) is None:
                return None
            figure.savefig(
                file := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type"))
            )
        return file.getvalue()

    return rendered


def _panels(count: int, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False, **options)[0])


@_svg
def spread(board: Leaderboard, name: str) -> Figure:
    """A dot for each case, on a box from the lower to the upper quartile."""
    keys = list(dict.fromkeys([board.question.metric, "dice", "cldice", "hd95"]))
    figure, panels = _panels(len(keys), 0.8 + 0.5 * len(board.entries), sharey=True)
    jitter = np.random.default_rng(0).uniform(-0.18, 0.18, len(board.cases))
    for axes, key in zip(panels, keys, strict=True):
        for row, entry in enumerate(board.entries):
            values, shade = entry.evaluation.values(name, key), colour(board, entry)
            if len(present := values[~np.isnan(values)]):
                low, median, high = np.percentile(present, [25, 50, 75])
                axes.fill_between([low, high], row - 0.3, row + 0.3, color=shade, alpha=0.18, linewidth=0)
                axes.plot([median] * 2, [row - 0.3, row + 0.3], color=shade, linewidth=2)
                axes.plot(
                    values,
                    row + jitter,
                    "o",
                    color=shade,
                    markersize=4,
                    alpha=0.7,
                    markeredgewidth=0,
                    rasterized=len(values) > 500,
                )
        better = "higher" if MEASURES[key].sign > 0 else "lower"
        axes.set_title(f"{MEASURES[key].title(board.unit)}, {better} is better")
        axes.grid(visible=False, axis="y")
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    panels[0].set_yticks(range(len(board.entries)), [entry.name for entry in board.entries])
    panels[0].set_ylim(len(board.entries) - 0.5, -0.5)
    return figure


@_svg
def learning_curves(board: Leaderboard) -> Figure | None:
    """Each fold thin, and their mean bold."""
    titles = {
        "training_loss": "Training loss",
        "validation_loss": "Validation loss",
        "pseudo_dice": "Dice on validation patches",
        "beta": "β, the contour term's weight",
    }
    logs = {entry: [fold.log.epochs for fold in entry.run_predictions.folds] for entry in board.entries}
    logged = {
        key for folds in logs.values() for epochs in folds for epoch in epochs.values() for key in epoch
    }
    if not (keys := [key for key in titles if key in logged]):
        return None
    figure, panels = _panels(len(keys), 2.8)
    for axes, key in zip(panels, keys, strict=True):
        for entry, folds in logs.items():
            curves = [{n + 1: epoch[key] for n, epoch in epochs.items() if key in epoch} for epochs in folds]
            for curve in curves:
                axes.plot(
                    list(curve), list(curve.values()), color=colour(board, entry), linewidth=0.6, alpha=0.3
                )
            numbers = sorted(set().union(*curves))
            means = [mean([curve[n] for curve in curves if n in curve]) for n in numbers]
            axes.plot(
                numbers, means, color=colour(board, entry), linewidth=1.8, marker="o" * (len(numbers) == 1)
            )
        axes.set(title=titles[key], xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    return figure


@_svg
def ranking_curves(board: Leaderboard, name: str) -> Figure | None:
    rankings = {
        e: ranking for e in board.entries if (ranking := e.evaluation.rankings.get(name)) and ranking.applies
    }
    if not rankings:
        return None
    figure, (roc, magnified, pr) = _panels(3, 3.4)
    for entry, ranking in rankings.items():
        fpr, sensitivity, precision = ranking.curves()
        # Of up to 65,536 levels, those a visible step apart.
        path = np.cumsum(
            sum(
                np.abs(np.diff(v, prepend=0)) for v in (fpr, sensitivity, precision, np.log10(fpr + 1e-6) / 6)
            )
        )
        kept = np.union1d(np.unique((path * 200).astype(int), return_index=True)[1], [len(path) - 1])
        shade = colour(board, entry)
        roc.plot([0, *fpr[kept]], [0, *sensitivity[kept]], color=shade, label=f"{ranking.auc_roc:.4f}")
        magnified.plot(fpr[kept], sensitivity[kept], color=shade)
        pr.step(
            [0, *sensitivity[kept]],
            [precision[0], *precision[kept]],
            color=shade,
            label=f"{ranking.auc_pr:.4f}",
        )
    whole = (-0.02, 1.02)
    roc.set(title="ROC", xlabel="False positive rate", ylabel="Sensitivity", xlim=whole, ylim=whole)
    magnified.set(
        title="ROC, on a logarithmic axis", xlabel="False positive rate", xlim=(1e-5, 1), ylim=whole
    )
    magnified.set_xscale("log")
    magnified.set_xticks([1e-4, 1e-2, 1], ["0.0001", "0.01", "1"])
    magnified.minorticks_off()
    pr.set(
        title="Precision and recall",
        xlabel="Recall (sensitivity)",
        ylabel="Precision",
        xlim=whole,
        ylim=whole,
    )
    roc.legend(title="AUC-ROC", loc="lower right", frameon=False)
    pr.legend(title="AUC-PR", loc="lower left", frameon=False)
    return figure
