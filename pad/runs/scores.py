"""Score files, in bob.pad's layout. Every reported figure is computed from these."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from pad.data.manifest.columns import adopt_aliases, normalize_id, refuse_aliases, refuse_typed_bona_fide
from pad.data.manifest.manifest import attack_types
from pad.data.manifest.tables import column_or_empty, read_table, require_columns
from pad.labels import BONA_FIDE, FRAME_COUNTS, class_of, simplified
from pad.rates import Trials
from pad.rates.videos import SUSPECT_REFUSALS, compute_deciding_rank, has_enough_frames
from pad.utils.files import write_whole

COLUMNS = ("claimed_id", "test_label", "is_bonafide", "attack_type", "score")
_TRUTHS = dict.fromkeys(("true", "t", "1", "yes", "wahr", "vrai", "verdadero"), True)
_TRUTHS |= dict.fromkeys(("false", "f", "0", "no", "falsch", "faux", "falso"), False)


def score_table(samples: pd.DataFrame, names: pd.Series, scores: np.ndarray, refusals: np.ndarray) -> pd.DataFrame:
    """From a manifest's rows, their paths, their scores, and the reason for each missing score."""
    columns = (
        samples["participant"],
        names,
        samples["label"] == BONA_FIDE,
        samples["attack_type"],
        scores.astype(float),
    )
    table = pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)))
    table = table.assign(**{column: samples[column] for column in ("video", *FRAME_COUNTS) if column in samples})
    return table.assign(refusal=refusals) if (refusals != "").any() else table


def write_scores(path: Path, scores: pd.DataFrame) -> None:
    write_whole(path, scores.to_csv(index=False, na_rep="nan", lineterminator="\n"))


def read_scores(path: Path) -> pd.DataFrame:
    """Only `is_bonafide` and `score` must be there. Without `claimed_id` there are no intervals."""
    table = read_table(path, ("score", "is_bonafide", *COLUMNS))
    adopt_aliases(table, ("is_bonafide", "attack_type", "claimed_id", "test_label", "video"))
    refuse_aliases(table, ["attack_type"], known=(*COLUMNS, "video"))
    require_columns(table, ("is_bonafide", "score"), f"A score file has {', '.join(COLUMNS)}.")
    truths = table.meanings("is_bonafide", _truth)
    table.refuse(truths.isna(), "is_bonafide '{}' is neither True nor False. Write one of those.", "is_bonafide")
    is_bona_fide = truths.astype(bool)
    refuse_typed_bona_fide(table, is_bona_fide)
    blanks = {column: "" for column in ("claimed_id", "test_label") if column not in table.cells}
    return table.cells.assign(
        is_bonafide=is_bona_fide, attack_type=attack_types(table, is_bona_fide), score=table.numbers("score"), **blanks
    )


def with_one_id_each(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Other systems' tables, with one spelling of each person's id in all of them."""
    ids = {name for table in tables.values() for name in table["claimed_id"].unique()}
    spellings = {normalize_id(name): name for name in sorted(ids)}
    changes = {name: spellings[normalize_id(name)] for name in ids}
    if len(spellings) == len(ids):
        return dict(tables)
    return {name: table.assign(claimed_id=table["claimed_id"].map(changes)) for name, table in tables.items()}


def trials_of(scores: pd.DataFrame) -> Trials:
    codes, names = scores["attack_type"].factorize(sort=True)
    has_bona_fide = len(names) > 0 and names[0] == ""  # which sorts first
    people = scores["claimed_id"].factorize(sort=True)[0]
    return Trials(scores["score"].to_numpy(), codes + (not has_bona_fide), list(names[int(has_bona_fide) :]), people)


def per_video(scores: pd.DataFrame) -> pd.DataFrame:
    """The score of each video, whose frames are grouped by the `video` column, or else by `test_label`'s folder.

    The rules are those of `pad predict`, so a video with too few scores has none. Frames that were sampled from a
    video stand for all of its usable ones.
    """
    names = scores["test_label"].str.replace("\\", "/", regex=False)
    videos = scores["video"] if "video" in scores else names.str.replace(r"/[^/]*$", "", regex=True)
    frames, usable = (pd.to_numeric(scores.get(column, np.nan), errors="coerce") for column in FRAME_COUNTS)
    table = scores.assign(test_label=videos.where(videos != "", names), frames=frames, usable=usable)
    table["is_suspect"] = column_or_empty(scores, "refusal").isin(SUSPECT_REFUSALS) & scores["score"].isna()
    groups = table.groupby(keys := list(COLUMNS[:-1]))
    deciding_ranks = compute_deciding_rank(groups["score"].transform("count"), groups["is_suspect"].transform("sum"))
    is_deciding = groups["score"].rank(method="first") - 1 == deciding_ranks
    video_scores = table.assign(score=table["score"].where(is_deciding)).groupby(keys)["score"].first()
    rows, counts = groups.size(), groups[["frames", "usable"]].max()
    scored = groups["score"].count() * counts["usable"].fillna(rows) / rows
    return video_scores.where(has_enough_frames(scored, counts["frames"].fillna(rows))).reset_index()


def has_videos(scores: pd.DataFrame) -> bool:
    return "video" in scores and bool((scores["video"] != "").any())


def _truth(cell: str) -> bool | None:
    label = class_of(cell)
    return label == BONA_FIDE if label else _TRUTHS.get(simplified(cell))
