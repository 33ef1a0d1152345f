"""The MWIR paper's D = |var(mask image) - var(real image)| for each person, in DoLP and in S0."""

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from pad.labels import ATTACK, BONA_FIDE
from pad.report.render.figures import STYLE, canvas
from pad.report.render.text_table import TextTable, number
from pad.runs.results import groups_of

_IMAGES = {"variance_dolp": "DoLP", "variance_s0": "S0"}


def d_statistic(samples: pd.DataFrame, by: str | None) -> pd.DataFrame:
    """Indexed by group and participant. Each class's variance is the mean over the person's captures."""
    variances = samples[list(_IMAGES)].apply(pd.to_numeric).rename(columns=_IMAGES)
    group = groups_of(samples, by).rename(by) if by else pd.Series("all", samples.index, name="captures")
    attack, real = (
        variances[samples["label"] == label].groupby([group, samples["participant"]]).mean()
        for label in (ATTACK, BONA_FIDE)
    )
    return (attack - real).abs().dropna()


def d_table(d: pd.DataFrame) -> TextTable:
    groups = list(d.index.unique(0))
    wide = d.unstack(0).reindex(columns=[(image, group) for group in groups for image in _IMAGES.values()])
    rows = [
        [name, *(number(value, ".0f") for value in row)] for name, row in [("median", wide.median()), *wide.iterrows()]
    ]
    note = "|var(mask) - var(real)| in squared grey levels, for people who have both."
    return TextTable(
        "D for each person", ["participant", *(f"{image}, {group}" for image, group in wide.columns)], rows, note
    )


@rc_context(STYLE)
def d_figure(d: pd.DataFrame) -> Figure:
    figure, axes = canvas(str(d.index.names[0]), "D (squared grey levels)")
    groups = list(d.index.unique(0))
    for index, image in enumerate(d.columns):
        for place, group in enumerate(groups):
            values, centre = d.loc[group, image], place + 0.36 * index - 0.18
            spread = np.linspace(-0.1, 0.1, len(values))
            axes.plot(centre + spread, values, ".", color=f"C{index}", label=None if place else image)
            axes.hlines(values.median(), centre - 0.15, centre + 0.15, "black")
    axes.set_xticks(range(len(groups)), groups)
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside upper center", ncols=2)
    return figure
