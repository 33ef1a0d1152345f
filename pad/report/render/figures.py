"""The plots of a run."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from pad.rates import Trials
from pad.report.render.tables import BLOCK_NAMES
from pad.runs.results import rates_at
from pad.utils.files import write_whole

# Dollar signs in the user's names are not mathematics; journals want TrueType fonts.
STYLE: Any = {
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "pad",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_DET_TICKS = np.array([0.1, 1, 5, 20, 50, 80])
_LINES = {"val": ":", "test": "-", "test_noisy": "--"}


def canvas(xlabel: str = "", ylabel: str = "", size: tuple[float, float] = (4.4, 3.4)) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def encoded(figure: Figure, form: str) -> bytes:
    content = io.BytesIO()
    with rc_context(STYLE):
        figure.savefig(content, format=form, dpi=110)
    figure.set_layout_engine("none")  # it is laid out now, which is half the work of saving it again
    return content.getvalue()


def save(figure: Figure, path: Path) -> None:
    write_whole(path, encoded(figure, path.suffix[1:].lower()))


def histogram(trials: Trials, threshold: float) -> Figure:
    figure, axes = canvas("score (higher is bona fide)", "share of the class")
    edges = np.histogram_bin_edges(np.append(trials.score[np.isfinite(trials.score)], threshold), 40)
    for index, (name, scores) in enumerate(
        zip(("bona fide", *trials.attack_types), trials.sorted_by_kind, strict=True)
    ):
        if len(scores):
            shares = np.histogram(scores.clip(edges[0], edges[-1]), edges)[0] / len(scores)
            axes.stairs(shares, edges, fill=index == 0, alpha=1 if index else 0.45, color=f"C{index}", label=name)
    axes.axvline(threshold, color="black", linestyle="--", linewidth=1, label="threshold")
    figure.legend(loc="outside upper center", ncols=3, columnspacing=1)
    return figure


def det(trials: Mapping[str, Trials], threshold: float) -> Figure:
    def deviate(rate: Any) -> np.ndarray:
        return ndtri(np.clip(rate, 0.0005, 0.9995))  # no errors lie on the axis

    figure, axes = canvas("pooled APCER (%)", "BPCER (%)")
    for name, own in trials.items():
        (line,) = axes.plot(deviate(own.curve.apcer), deviate(own.curve.bpcer), _LINES[name], label=BLOCK_NAMES[name])
        rates = rates_at(own, threshold)
        axes.plot(deviate(rates["apcer_pooled"]), deviate(rates["bpcer"]), "o", color=line.get_color())
    limits, labels = (deviate(0) - 0.1, deviate(0.9)), [f"{tick:g}" for tick in _DET_TICKS]
    ticks = deviate(_DET_TICKS / 100)
    axes.set(xticks=ticks, yticks=ticks, xticklabels=labels, yticklabels=labels, xlim=limits, ylim=limits)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    return figure


def roc(trials: Mapping[str, Trials]) -> Figure:
    figure, axes = canvas("pooled APCER", "1 - BPCER")
    for name, own in trials.items():
        axes.plot(
            own.curve.apcer, 1 - own.curve.bpcer, _LINES[name], label=f"{BLOCK_NAMES[name]}, AUC {own.curve.auc:.3f}"
        )
    axes.legend(loc="lower right")
    return figure


def precision_recall(trials: Mapping[str, Trials]) -> Figure:
    figure, axes = canvas("recall of bona fide", "precision")
    for name, own in trials.items():
        curve, label = own.curve, f"{BLOCK_NAMES[name]}, AP {own.curve.average_precision:.3f}"
        axes.step(
            1 - curve.bpcer, np.append(curve.precision, curve.precision[-1]), _LINES[name], where="post", label=label
        )
    axes.set_ylim(0, 1.03)
    axes.legend(loc="lower left")
    return figure


def training_curves(history: Sequence[Mapping[str, Any]], best_epoch: int | None) -> Figure:
    figure, axes = canvas("epoch")
    for key, label in (("train_loss", "training loss"), ("val_loss", "validation loss"), ("val_eer", "validation EER")):
        points = [(record["epoch"], record[key]) for record in history if record.get(key) is not None]
        if points:
            axes.plot(*zip(*points, strict=True), ".-", label=label)
    if best_epoch is not None:
        axes.axvline(best_epoch, color="black", linestyle="--", linewidth=1, label="kept")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set_ylim(bottom=0)
    axes.legend()
    return figure


def block_maps(maps: Mapping[str, Any]) -> Figure:
    figure = Figure((4.4, 2.4), layout="constrained")
    highest = max(np.max(blocks) for blocks in maps.values())
    for index, (label, blocks) in enumerate(maps.items(), start=1):
        axes = figure.add_subplot(1, len(maps), index, title=label.replace("_", " "), xticks=[], yticks=[])
        image = axes.imshow(blocks, cmap="magma", vmin=0, vmax=highest, interpolation="none")
    figure.colorbar(image, ax=figure.axes, shrink=0.7)
    return figure
