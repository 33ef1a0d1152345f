"""Who goes into train, validation and test. Row order and the training seed have no say."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from pad.data.manifest.manifest import Manifest
from pad.data.splits.groups import check_domain, check_grouping, domains_of, overlap, units_of
from pad.data.splits.instruments import separate_all_instruments, separate_instruments
from pad.data.splits.settings import SplitRules, SplitSettings
from pad.data.splits.stratification import InfeasibleSplitError, deal
from pad.errors import PadError, listing
from pad.labels import ATTACK, BONA_FIDE, BY_IMAGE, BY_PARTICIPANT, SPLITS, folded

UNUSED = ""
TRAIN, VAL, TEST = range(len(SPLITS))
_STAND_IN_VAL = 0.2
_INNER_FOLDS = 5
_DEFAULT_RULES = SplitRules()
_IF_OTHERS = (
    "Move them to train. If only the id is the same, give this data its own data.name; if an image only looks like "
    "one of that run's, add data.allow=[similar_images]."
)


def split_rows(
    manifest: Manifest,
    options: SplitSettings,
    acquired: np.ndarray,
    latest: np.ndarray | None = None,
    rules: SplitRules = _DEFAULT_RULES,
) -> np.ndarray:
    """`train`, `val`, `test` or `UNUSED` for each row.

    `latest` is the last of `SPLITS` that each row may be in: a model that starts from another must not be validated
    on that one's training people, nor tested on any of its people.
    """
    cells = manifest.cells
    latest = np.full(len(cells), TEST) if latest is None else latest
    held_out = _held_out(manifest, options.hold_out_attack)
    check_grouping(manifest, options)
    check_domain(manifest, options)
    is_loose = options.by == BY_IMAGE and not rules.groups_copies
    units = manifest.names.factorize(sort=True)[0] if is_loose else units_of(manifest, options)
    holds = _holdings(manifest, units, acquired, held_out)
    may_be = pd.Series(latest).groupby(units).min().to_numpy()
    rng = np.random.default_rng(options.seed)
    # Without validation, the same people are tested as with it, so that such runs can be compared with the others.
    drawn = options if options.val else replace(options, val=min(_STAND_IN_VAL, (1 - options.test) / 2))
    follows_column = "split" in cells and bool(options.test) and not options.domain
    try:
        if not options.test:
            splits = np.full(len(cells), "train", "U5")
        elif options.domain:
            splits = _hold_out_domain(manifest, drawn, units, acquired, held_out, may_be, rng)
        elif follows_column:
            splits = _follow_column(manifest, options, units, holds, may_be, rng)
        else:
            splits = _draw(drawn, holds, may_be, rng)[units]
    except InfeasibleSplitError as error:
        new = f" ({(may_be == TEST).sum()} new to model.init_from, and {(may_be == TRAIN).sum()} that it trained on)"
        unit = "participants" if options.by == BY_PARTICIPANT else f"groups by {options.by}"
        people = f"{len(holds)} {unit}" + ("" if (may_be == TEST).all() else new)
        is_joined = options.by != BY_PARTICIPANT and manifest.has_id.any() and not options.allow_overlap
        joined = " Groups that share a person count as one, unless split.allow_overlap=true." if is_joined else ""
        with_faces, with_attacks = np.count_nonzero(holds[:, :2], axis=0)
        raise PadError(
            f"{manifest.path}: {people} cannot be split so that every part has both classes; {with_faces} "
            f"have bona fide faces and {with_attacks} attacks.{joined} Add people, use fewer split.folds, or "
            "raise split.val and split.test."
        ) from error
    if not (options.val or follows_column):
        splits[splits == "val"] = "train"
    if held_out.any() and options.test and not (options.folds or options.domain) and "test" not in splits[held_out]:
        raise PadError(
            f"Nobody in the test split has the held-out attack '{options.hold_out_attack}'. Use split.folds, or "
            "another split.seed."
        )
    splits[held_out & (splits != "test")] = UNUSED
    if options.disjoint_instruments:
        splits[separate_all_instruments(manifest, splits, options, rng)] = UNUSED
    elif (
        options.disjoint_instruments is None and "instrument" in cells and not (follows_column or options.allow_overlap)
    ):
        splits[separate_instruments(manifest, splits, acquired, options)] = UNUSED
    if options.contrast < 1:
        splits[_thinned(manifest, (splits == "train") & acquired, splits == "train", options)] = UNUSED
    for split in SPLITS[:2] if options.val or "val" in splits else SPLITS[:1]:
        for label in {BONA_FIDE, ATTACK} - set(cells["label"][(splits == split) & acquired].unique()):
            raise PadError(
                f"{manifest.path}: the {split} split has no {label} sample with a face, so no "
                f"{'model' if split == 'train' else 'threshold'} can come from it. Add some, or change the split."
            )
    return splits


def inner_folds(manifest: Manifest, units: np.ndarray, rows: np.ndarray, seed: int) -> np.ndarray | None:
    """For each row its fold, or -1 if it is not among `rows`. None if not even two folds can each hold both classes."""
    members, owner = np.unique(units[rows], return_inverse=True)
    chosen = np.isin(np.arange(len(units)), rows)
    holds, folds = _holdings(manifest, units, chosen, np.zeros(len(units), bool))[members], np.full(len(units), -1)
    with suppress(InfeasibleSplitError):
        folds[rows] = _assign_feasible_folds(holds, _INNER_FOLDS, seed, balance=True)[owner]
        return folds
    return None


def _assign_feasible_folds(holds: np.ndarray, max_count: int, seed: int, balance: bool = False) -> np.ndarray:
    """Each unit's fold, among the largest number from 2 to `max_count` for which every fold has both classes."""
    for count in range(min(max_count, np.count_nonzero(holds[:, :2], axis=0).min()), 1, -1):
        with suppress(InfeasibleSplitError):
            sizes = [len(fold) for fold in np.array_split(holds, count)]
            return deal(holds, sizes, np.random.default_rng(seed), balance=balance)
    raise InfeasibleSplitError


def _held_out(manifest: Manifest, attack: str | None) -> np.ndarray:
    types = manifest.cells["attack_type"]
    if attack is None:
        return np.zeros(len(types), bool)
    rows = (types.map(folded) == folded(attack)).to_numpy()
    if not rows.any():
        known = listing(sorted(set(types.unique()) - {""}))
        raise PadError(f"split.hold_out_attack={attack} is not in {manifest.path}. Choose one of {known}.")
    return rows


def _holdings(manifest: Manifest, units: np.ndarray, acquired: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """(units, 2 + types): each one's bona fide faces, attacks, and attacks of each type."""
    is_attack = ~manifest.is_bona_fide & acquired
    types, names = manifest.cells["attack_type"].factorize(sort=True)
    holds = np.zeros((units.max() + 1, 2 + len(names)), int)
    np.add.at(holds, (units[manifest.is_bona_fide & acquired], 0), 1)
    np.add.at(holds, (units[is_attack & ~held_out], 1), 1)
    np.add.at(holds, (units[is_attack], 2 + types[is_attack]), 1)
    return holds


def _draw(options: SplitSettings, holds: np.ndarray, latest: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    count, may_test = len(holds), latest == TEST
    if options.folds:
        sizes = [len(fold) for fold in np.array_split(range(may_test.sum()), options.folds)]
        is_test = np.zeros(count, bool)
        is_test[may_test] = deal(holds[may_test], sizes, rng, balance=options.balance) == options.fold
        splits = np.full(count, "test", "U5")
        splits[~is_test] = _carve_validation(np.flatnonzero(~is_test), holds, latest, options, rng)
        return splits
    untrained = int((latest >= VAL).sum())
    test = min(_share(count, options.test), int(may_test.sum()), untrained - 1)
    val = min(_share(count, options.val), untrained - test)
    return np.array(SPLITS)[deal(holds, [count - val - test, val, test], rng, latest, options.balance)]


def _hold_out_domain(
    manifest: Manifest,
    options: SplitSettings,
    units: np.ndarray,
    acquired: np.ndarray,
    held_out: np.ndarray,
    latest: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Test on one domain. Its tested people are left out of the others, which give training and validation."""
    folds, names = domains_of(manifest, str(options.domain))
    is_inside, count = folds == options.fold, len(latest)
    inside, outside = (np.bincount(units[rows], minlength=count) > 0 for rows in (is_inside, ~is_inside))
    is_tested = inside & (latest == TEST)
    shared = np.flatnonzero(is_tested & outside)
    if not options.allow_overlap and 2 * len(shared) > outside.sum():  # testing them all would leave too few
        # Every fold draws the same groups, so that each person is tested in one domain.
        groups = _assign_feasible_folds(
            _holdings(manifest, units, acquired, held_out)[shared], len(names), options.seed
        )
        is_tested[shared] = groups == options.fold % (groups.max() + 1)
    if not is_tested.any():
        raise InfeasibleSplitError
    splits = np.full(len(units), UNUSED, "U5")
    splits[is_inside & is_tested[units]] = "test"
    learns = ~is_inside & (options.allow_overlap | ~is_tested[units])
    holds = _holdings(manifest, units, acquired & learns, held_out)
    splits[learns] = _carve_validation(units[learns], holds, latest, options, rng)
    return splits


def _carve_validation(
    units: np.ndarray, holds: np.ndarray, latest: np.ndarray, options: SplitSettings, rng: np.random.Generator
) -> np.ndarray:
    """`train` or `val` for each of `units`, which index `holds` and `latest` and may repeat."""
    people, owner = np.unique(units, return_inverse=True)
    val = min(_share(len(people), options.val / (1 - options.test)), int((latest[people] >= VAL).sum()))
    return np.array(SPLITS)[deal(holds[people], [len(people) - val, val], rng, latest[people], options.balance)[owner]]


def _share(count: int, share: float) -> int:
    return max(1, int(count * share + 0.5))


def _follow_column(
    manifest: Manifest,
    options: SplitSettings,
    units: np.ndarray,
    holds: np.ndarray,
    latest: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    splits = manifest.cells["split"].to_numpy().astype("U5")
    if options.folds:
        raise PadError(
            f"{manifest.path} has a 'split' column, and split.folds is set. Drop one of the two; in a sweep, add "
            "sweep.folds=null."
        )
    manifest.refuse(
        splits == "", "split is empty. Give every manifest a 'split' column or none, or test by split.domain=dataset."
    )
    if not options.allow_overlap and (message := overlap(manifest, options)):
        raise PadError(message)
    if "test" not in splits:
        raise PadError(f"{manifest.path}: the 'split' column has no test rows. Add some, or drop the column.")
    manifest.refuse(
        (latest[units] < TEST) & (splits == "test"),
        "model.init_from has trained or validated on participant '{}', who cannot be tested. " + _IF_OTHERS,
        "participant",
    )
    manifest.refuse(
        (latest[units] < VAL) & (splits == "val"),
        "model.init_from has trained on participant '{}', who cannot help to choose a threshold. " + _IF_OTHERS,
        "participant",
    )
    if options.val and "val" not in splits:
        splits[splits == "train"] = _carve_validation(units[splits == "train"], holds, latest, options, rng)
    return splits


def _thinned(manifest: Manifest, usable: np.ndarray, is_train: np.ndarray, options: SplitSettings) -> np.ndarray:
    """Rows to drop so that only `contrast` of the training participants keep both classes."""
    people = manifest.cells["participant"]
    classes = manifest.cells["label"][usable].groupby(people[usable]).agg(["nunique", "first"])
    both = np.random.default_rng([options.seed, 1]).permutation(classes.index[classes["nunique"] == 2])
    rest = both[int(options.contrast * len(classes) + 0.5) :]
    single = classes["first"][classes["nunique"] == 1]
    live = np.clip((len(rest) + len(single) + 1) // 2 - (single == BONA_FIDE).sum(), 0, len(rest))
    return is_train & np.where(manifest.is_bona_fide, people.isin(rest[live:]), people.isin(rest[:live]))
