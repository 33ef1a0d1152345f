"""Keeping the individual masks and prints of the test split out of training and validation."""

from collections.abc import Iterator
from math import ceil

import numpy as np
import pandas as pd

from pad.data.manifest.manifest import Manifest
from pad.data.splits.settings import SplitSettings
from pad.errors import PadError
from pad.labels import ATTACK, folded, person_key


def instruments_of(cells: pd.DataFrame) -> pd.Series:
    names = cells["instrument"].map(folded)
    spellings = {person_key(name): name for name in sorted(names.unique())}
    return names.map({name: spellings[person_key(name)] for name in names.unique()}).where(cells["label"] == ATTACK, "")


def separate_all_instruments(
    manifest: Manifest, splits: np.ndarray, options: SplitSettings, rng: np.random.Generator
) -> np.ndarray:
    """The mask of rows to drop. Each instrument that is both tested and not is assigned to one of those sides."""
    if "instrument" not in manifest.cells:
        raise PadError(f"split.disjoint_instruments needs an 'instrument' column in {manifest.path}. Add it.")
    instruments = instruments_of(manifest.cells)
    manifest.refuse((instruments == "") & ~manifest.is_bona_fide, "the attack has no instrument. Name it.")
    is_test = splits == "test"
    shared = rng.permutation(sorted(set(instruments[is_test]) & set(instruments[~is_test]) - {""}))
    for_test = shared[: ceil(len(shared) * _get_test_fraction(options))]
    return instruments.isin(shared).to_numpy() & (instruments.isin(for_test).to_numpy() != is_test)


def separate_instruments(
    manifest: Manifest, splits: np.ndarray, acquired: np.ndarray, options: SplitSettings
) -> np.ndarray:
    """The same for each attack type that training and the test can both keep, while validation keeps an attack.

    Successive folds test other instruments.
    """
    rows = pd.DataFrame(
        {"instrument": instruments_of(manifest.cells).to_numpy(), "type": manifest.cells["attack_type"].to_numpy()}
    ).assign(split=splits)
    cells = rows[acquired & ~manifest.is_bona_fide & (splits != "")].drop_duplicates()
    is_test = cells["split"] == "test"
    shared = set(cells["instrument"][is_test]) & set(cells["instrument"][~is_test]) - {""}
    required, tested, untested = _list_required(cells), set[str](), set[str]()
    for _, names in rows["instrument"][rows["instrument"] != ""].groupby(rows["type"]):
        order = np.random.default_rng(options.seed).permutation(sorted(names.unique()))
        offset = options.fold * max(1, len(order) // (options.folds or len(order)))
        candidates = [name for name in np.roll(order, -offset) if name in shared]
        for start in range(len(candidates)):
            selected = set(np.roll(candidates, -start)[: ceil(len(candidates) * _get_test_fraction(options))])
            others = set(candidates) - selected
            if _list_required(cells[~_is_dropped(cells, tested | selected, untested | others)]) == required:
                tested, untested, shared = tested | selected, untested | others, shared - set(candidates)
                break
    return _is_dropped(rows, tested, untested)


def describe_instruments(manifest: Manifest, splits: np.ndarray, options: SplitSettings) -> Iterator[str]:
    """Caveats: how many test instruments were seen in training, and how many attacks the split leaves unused."""
    if "instrument" not in manifest.cells or not {"train", "test"} <= set(splits):
        return
    instruments = instruments_of(manifest.cells)
    tested, trained = (set(instruments[splits == split]) - {""} for split in ("test", "train"))
    text = f"{len(tested & trained)} of the {len(tested)} test instruments were seen in training."
    if tested & trained:
        text += " split.disjoint_instruments=true drops whatever it takes to keep them apart."
    yield text
    is_attack = ~manifest.is_bona_fide
    wearer_counts = manifest.cells["participant"].groupby(instruments.to_numpy()).transform("nunique").to_numpy()
    unused_count = int((is_attack & (splits == "") & (wearer_counts > 1)).sum())
    if unused_count and options.disjoint_instruments is not False:
        yield (
            f"The split leaves out {unused_count:,} of the {is_attack.sum():,} attacks, whose instruments several "
            "people use. With split.disjoint_instruments=false, none is dropped to keep instruments apart."
        )


def _get_test_fraction(options: SplitSettings) -> float:
    return 1 / options.folds if options.folds else options.test


def _is_dropped(rows: pd.DataFrame, tested: set[str], untested: set[str]) -> np.ndarray:
    return np.where(rows["split"] == "test", rows["instrument"].isin(untested), rows["instrument"].isin(tested))


def _list_required(cells: pd.DataFrame) -> set[tuple[str, str]]:
    """The pairs of split and attack type that must keep a sample. Validation needs an attack of any type."""
    return set(zip(cells["split"], cells["type"].mask(cells["split"] == "val", ""), strict=True))
