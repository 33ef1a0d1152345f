"""The tables of one run or one pair of score files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pad.labels import ATTACK, BONA_FIDE
from pad.report.render.text_table import TextTable, number, percent

Block = Mapping[str, Any]

RATE_NAMES = {
    "acer": "ACER",
    "apcer": "APCER (worst type)",
    "bpcer": "BPCER",
    "apcer_pooled": "APCER (pooled)",
    "hter": "HTER",
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "eer": "EER",
    "auc": "AUC",
    "ap": "AP",
}
BLOCK_NAMES = {"val": "validation", "test": "test", "test_noisy": "noisy test"}
TESTS = ("test", "test_noisy")
MAIN_RATES = ("acer", "apcer", "bpcer", "hter")


def rate(block: Block, name: str) -> str:
    return percent(block[name], (block.get("intervals") or {}).get(name))


def refused_share(block: Block) -> float | None:
    refused = block["failures"][BONA_FIDE]
    return refused / total if (total := refused + block["scored"][BONA_FIDE]) else None


def format_refused_shares(blocks: Mapping[str, Block]) -> str:
    """Of bona fide samples, as `clean / noisy`."""
    return " / ".join(percent(refused_share(blocks[name])) for name in TESTS)


def unit_of(result: Mapping[str, Any]) -> str:
    """What was kept apart and resampled. Where ids are lacking, groups stand in for people."""
    return str(result.get("unit", "participants"))


def result_tables(result: Mapping[str, Any]) -> list[TextTable]:
    blocks, videos = _select_blocks(result), _select_blocks(result.get("by_video", {}))
    grids = []
    if folds := _select_blocks(result.get("estimate") or {}):
        rows = [*_format_rates(folds, MAIN_RATES), _format_refusals(folds)]  # pooled decisions have no EER or AUC
        note = (
            "The pooled decisions of models that were trained in the same way on folds. This model itself has no test."
        )
        grids.append(TextTable("Estimate from cross-validation (%)", ["", *folds], rows, note))
    chosen = f"{result['criterion']}, on validation" if "criterion" in result else "stored with the model"
    note = f"Threshold {number(result['threshold'], '.6g')} ({chosen}). EER, AUC and AP do not use it."
    if any(block["intervals"] for block in blocks.values()):
        note += f" Brackets are 95% intervals over {unit_of(result)}."
    grids.append(TextTable(f"Error rates{' by frame' if videos else ''} (%)", ["", *blocks], _rate_rows(blocks), note))
    rows = [[unit_of(result), *(f"{block['participants']:,}" for block in blocks.values())], *_count_rows(blocks)]
    grids.append(TextTable("Samples", ["", *blocks], rows, "Refused samples have no score, and are in no error rate."))
    if videos:
        rows = _format_rates(videos, (*MAIN_RATES, "eer", "auc"))
        rows += [[f"videos: {kind}", *counts] for kind, *counts in _count_rows(videos)]
        note = "Each video's score at the same threshold. One with too few usable frames is refused, as in pad predict."
        grids.append(TextTable("Error rates by video (%)", ["", *videos], rows, note))
    if learned := result.get("learned"):
        values = [f"{value:.4g}" for value in learned.values()]
        grids.append(TextTable("Learned values", list(learned), [values], text_columns=0))
    return grids


def _select_blocks(result: Mapping[str, Any]) -> dict[str, Block]:
    """By the titles of their columns."""
    return {title: result[name] for name, title in BLOCK_NAMES.items() if result.get(name)}


def _format_rates(blocks: Mapping[str, Block], names: Iterable[str]) -> list[list[str]]:
    return [[RATE_NAMES[name], *(rate(block, name) for block in blocks.values())] for name in names]


def _format_refusals(blocks: Mapping[str, Block]) -> list[str]:
    return ["bona fide refused (not in BPCER)", *(percent(refused_share(block)) for block in blocks.values())]


def _attack_types(blocks: Iterable[Block]) -> list[str]:
    return sorted({kind for block in blocks for kind in block["apcer_by_attack"]})


def _rate_rows(blocks: Mapping[str, Block]) -> list[list[str]]:
    def format_apcer(block: Block, kind: str) -> str:
        limits = (block["intervals"] or {}).get("apcer_by_attack", {})
        return percent(block["apcer_by_attack"].get(kind), limits.get(kind))

    columns, rows = list(blocks.values()), _format_rates(blocks, RATE_NAMES)
    rows[4:4] = [
        [f"APCER of {kind}", *(format_apcer(block, kind) for block in columns)] for kind in _attack_types(columns)
    ]
    rows.insert(3, _format_refusals(blocks))
    for target in columns[0]["bpcer_at_apcer"]:
        points = [block["bpcer_at_apcer"][target] for block in columns]
        rows.append([f"BPCER at validation APCER {target}", *(percent(point["bpcer"]) for point in points)])
    return rows


def _count_rows(blocks: Mapping[str, Block]) -> list[list[str]]:
    def counted(scored: int, failed: int) -> str:
        return f"{scored:,}" + (f" + {failed:,} refused" if failed else "")

    columns = blocks.values()
    rows = [["bona fide", *(counted(block["scored"][BONA_FIDE], block["failures"][BONA_FIDE]) for block in columns)]]
    for kind in _attack_types(columns):
        counts = ([block[part]["by_attack"].get(kind, 0) for part in ("scored", "failures")] for block in columns)
        rows.append([kind, *(counted(*pair) for pair in counts)])
    return rows


def robustness_table(records: Sequence[Block], title: str = "Robustness (%)") -> TextTable:
    kinds = _attack_types(records)
    rows = [
        [
            record["noise"],
            f"{record['severity']:g}",
            *(percent(record.get(name)) for name in ("acer", "bpcer", "bona_fide_refused")),
            *(percent(record["apcer_by_attack"].get(kind)) for kind in kinds),
        ]
        for record in records
    ]
    header = ["noise", "severity", "ACER", "BPCER", "bona fide refused", *(f"APCER {kind}" for kind in kinds)]
    return TextTable(title, header, rows, "Test split, at the stored threshold.")


def quality_tables(records: Sequence[Block] | None) -> list[TextTable]:
    rows = [
        [
            record["noise"],
            f"{record['severity']:g}",
            percent(record["attacks_accepted"]),
            percent(record["rise"], sign="+"),
            percent(record["bona_fide_lost"]),
        ]
        for record in records or ()
    ]
    header = ["change", "severity", "attacks let through", "rise (points)", "real faces turned away"]
    note = (
        "An attacker can make the picture worse on purpose. The rise is over the unchanged test samples, and refusals "
        "count as rejections."
    )
    return [TextTable("Worse pictures (%)", header, rows, note)] if rows else []


def breakdown_table(column: str, groups: Mapping[str, Block]) -> TextTable:
    rows = [
        [
            value or "(empty)",
            f"{block['scored'][BONA_FIDE] + block['scored'][ATTACK]:,}",
            *(rate(block, name) for name in MAIN_RATES),
            percent(refused_share(block)),
        ]
        for value, block in groups.items()
    ]
    header = [column, "samples", *(RATE_NAMES[name] for name in MAIN_RATES), "bona fide refused"]
    return TextTable(f"Test rates by {column} (%)", header, rows)


def evaluation_tables(evaluation: Mapping[str, Any]) -> list[TextTable]:
    breakdowns = [breakdown_table(column, groups) for column, groups in evaluation["breakdown"].items()]
    changed = [robustness_table(evaluation["robustness"]), *quality_tables(evaluation.get("quality"))]
    return [*result_tables(evaluation), *breakdowns, *changed]


def difference(change: Mapping[str, Any]) -> str:
    return percent(change["difference"], change["interval"], sign="+")


def comparison_table(comparison: Mapping[str, Any]) -> TextTable:
    rows = [
        [BLOCK_NAMES[block], RATE_NAMES[name], percent(rates["first"]), percent(rates["second"]), difference(rates)]
        for block in TESTS
        for name, rates in comparison[block].items()
    ]
    note = "Each run at its own threshold. Brackets are 95% intervals from reweighting the same participants in both."
    return TextTable("Paired comparison (%)", ["", "", "first", "second", "second - first"], rows, note, 2)
