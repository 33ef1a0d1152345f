"""What bob.pad.base makes of two score files, as JSON. Run it with the Python of `.venv-bob`."""

import json
import sys
from importlib.util import find_spec, module_from_spec

# These packages' `__init__` imports pipelines that need NumPy 1. Registering them skips it.
for package in ("bob.bio.base", "bob.pad.base"):
    sys.modules[package] = module_from_spec(find_spec(package))

from bob.measure import farfrr  # noqa: E402
from bob.measure.utils import remove_nan  # noqa: E402
from bob.pad.base.error_utils import apcer_bpcer, calc_threshold, split_csv_pad_per_pai  # noqa: E402
from numpy import array  # noqa: E402


def scored(file):
    """bob's functions expect failures to acquire to have been taken out."""
    bona_fide, attacks = split_csv_pad_per_pai(file)
    return remove_nan(array(bona_fide))[0], {kind: remove_nan(array(own))[0] for kind, own in attacks.items()}


(val_bona_fide, val_attacks), (bona_fide, attacks) = map(scored, sys.argv[1:3])
val_pooled, pooled = ([score for own in types.values() for score in own] for types in (val_attacks, attacks))
rates = {}
for criterion in ("eer", "bpcer10", "bpcer20", "bpcer100"):
    threshold = calc_threshold(criterion, val_bona_fide, list(val_attacks.values()), val_pooled)
    _, apcer, bpcer = apcer_bpcer(threshold, bona_fide, *attacks.values())
    hter = sum(farfrr(pooled, bona_fide, threshold)) / 2
    rates[criterion] = {"threshold": float(threshold), "apcer": apcer, "bpcer": bpcer, "hter": hter}
print(json.dumps(rates))
