"""Checking a sweep's runs against their data, and giving each its id and folder."""

from collections.abc import Callable
from dataclasses import astuple, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from pad.config import Config, settings_of
from pad.config.data import manifest_of, modality_of
from pad.config.loading import with_absolute_paths
from pad.config.run import Run, code_of, data_digest, identify
from pad.config.trainer import TrainerSettings
from pad.data.cache.fingerprints import FingerprintedManifest, fingerprinted
from pad.data.checks.validation import vet_manifest
from pad.data.manifest.manifest import Manifest
from pad.data.splits.groups import domains_of
from pad.data.splits.splitter import split_rows
from pad.errors import PadError
from pad.labels import BLOCK_HEAD, BLOCK_SVM
from pad.report.render.text_table import TextTable, show
from pad.utils.components import SNAPSHOT, components_in
from pad.utils.files import FORMAT, to_json, write_whole
from pad.workflows.sweep.outputs import archive_outputs, validate_sweep_directory
from pad.workflows.sweep.spec import MAX_RUNS, SweepSpec, Variant

# The schema has checked these fully. For any other, Lightning is asked.
_PLAIN_TRAINER_KEYS = ("max_epochs", "max_steps", "accelerator", "devices", "precision", "check_val_every_n_epoch")


class Job(NamedTuple):
    id: str
    variant: Variant
    config: Config
    log: Path
    code: dict[Path, Path]  # the user's files, by where the sweep keeps its copy of each

    @property
    def run(self) -> Run:
        return Run(str(self.config.run.dir))

    @property
    def state(self) -> str:
        return "finished" if self.run.is_finished else "resumable" if self.run.last.exists() else "new"


def plan_jobs(spec: SweepSpec) -> list[Job]:
    """One job for each variant. Arms with equal settings share a run."""
    opened: dict[str, tuple[FingerprintedManifest, str]] = {}
    tried_splits: set[str] = set()
    tried_arms: set[str] = set()
    vetted: set[str] = set()
    jobs = []

    def source_of(config: Config) -> str:
        data, split = config.data, config.split
        reading = data.manifest, data.name, data.bona_fide_label, data.mosaic, data.streams
        if (source := repr((*reading, config.modality, split.by, split.domain))) not in opened:
            opened[source] = (found := open_captures(config)), data_digest(found, split)
        return source

    for variant in _with_domains(spec.variants, lambda config: opened[source_of(config)][0].manifest):
        config = with_absolute_paths(replace(variant.config, run=replace(variant.config.run, dir=None)))
        data, source = config.data, source_of(config)
        captures, digest = opened[source]
        try:
            config.require_splits()
            if (split := repr((source, astuple(config.split)))) not in tried_splits:
                split_rows(captures.manifest, config.split, np.ones(len(captures.manifest), bool))
                tried_splits.add(split)
            if variant.arm not in tried_arms:
                _check_resources(config, spec)
                _check_parts(config)
                tried_arms.add(variant.arm)
        except PadError as error:
            raise PadError(f"{variant.title}: {error}") from error
        identity = identify(config, digest)
        run_id = identity.id
        # Runs can wait for hours, and must still get the code that their ids were made from.
        copies = spec.folder / SNAPSHOT / xxhash.xxh3_64_hexdigest(repr(identity.code).encode())[:12]
        code = {copies / name: file for name, file in code_of(config).items()}
        if code:
            config.run.code_dirs = [str(copies), *(config.run.code_dirs or ())]
        config.run.dir, config.run.report = str(spec.folder / run_id), spec.options.sweep.reports
        if (vetting := repr((source, data.allow))) not in vetted:
            vet_manifest(captures.manifest, data.allow)
            vetted.add(vetting)
        config.wandb.group = config.wandb.group or spec.name
        config.wandb.name = variant._replace(domain="").title if _is_public(variant) else None
        jobs.append(Job(run_id, variant, config, spec.folder / "logs" / f"{run_id}.log", code))
    validate_sweep_directory(spec.folder, {job.id for job in jobs}, {digest for _, digest in opened.values()})
    return jobs


def _with_domains(variants: list[Variant], get_manifest: Callable[[Config], Manifest]) -> list[Variant]:
    """A variant with `split.domain` has one fold for each of that column's values, which only the data can tell."""
    folds = []
    for variant in variants:
        split = variant.config.split
        if not split.domain:
            folds.append(variant)
            continue
        for fold, name in enumerate(domains_of(get_manifest(with_absolute_paths(variant.config)), split.domain)[1]):
            folds.append(variant._replace(config=replace(variant.config, split=replace(split, fold=fold)), domain=name))
    if len(folds) > MAX_RUNS:
        raise PadError(f"These domains make {len(folds):,} runs, over the limit of {MAX_RUNS:,}. Choose fewer.")
    return folds


def show_plan(spec: SweepSpec, jobs: list[Job]) -> None:
    rows = [[job.id, job.variant.title, job.state] for job in jobs]
    show([TextTable(f"{len(jobs)} runs in {spec.folder}", ["id", "run", "state"], rows, "", 3)])


def write_plan(spec: SweepSpec, jobs: list[Job]) -> None:
    archive_outputs(spec.folder, {job.id for job in jobs})
    for copy, file in {copy: file for job in jobs for copy, file in job.code.items()}.items():
        write_whole(copy, file.read_bytes())
    runs = [
        {
            "id": run_id,
            "arm": variant.arm,
            "place": variant.place,
            "fold": config.split.fold if config.split.folds or config.split.domain else None,
            "seed": config.seed,
        }
        | ({"domain": variant.domain} if variant.domain else {})
        for run_id, variant, config, *_ in jobs
    ]
    options = spec.options.sweep
    plan = {
        "name": spec.name,
        "axes": spec.axes,
        "baseline": options.baseline,
        "rates": options.rates,
        "paper": spec.paper,
    }
    write_whole(spec.folder / "sweep.json", to_json({"format": FORMAT} | plan | {"runs": runs}))


def open_captures(config: Config) -> FingerprintedManifest:
    manifest = manifest_of(config, modality_of(config))
    captures = fingerprinted(manifest, config.data.cache_dir)
    manifest.refuse(captures.is_missing, "a file is missing or unreadable. `pad check` lists them all.")
    return captures


def _is_public(variant: Variant) -> bool:
    """Whether W&B may have the arm's name. One from a grid can hold a path, or text from a component's arguments."""
    arguments = (own.get("init_args", {}).values() for own in components_in(settings_of(variant.config)))
    texts = [value for values in arguments for value in values if isinstance(value, str) and value]
    is_quoted = any(text in variant.place or f"={text}" in variant.arm for text in texts)
    return not (is_quoted or "/" in variant.arm or "\\" in variant.arm)


def _check_parts(config: Config) -> None:
    modality, augment = modality_of(config), config.augment
    modality.check_choices(config.data.detector, augment.policy)
    modality.training_noises(augment.noises, augment.without or ())
    usual = replace(TrainerSettings(), **{name: getattr(config.trainer, name) for name in _PLAIN_TRAINER_KEYS})
    if (
        config.has_components
        or config.model.freeze
        or config.model.noise_head
        or config.model.init_from
        or usual != config.trainer
    ):
        from pad.train.run import check_parts  # Lightning takes seconds to import

        check_parts(config)


def _check_resources(config: Config, spec: SweepSpec) -> None:
    slurm, model = spec.options.slurm, config.model
    devices = config.trainer.devices
    if config.trainer.num_nodes > 1:
        raise PadError("a sweep gives each run one node. Leave trainer.num_nodes at 1.")
    if devices != 1 and not (
        slurm.partition and isinstance(devices, int) and devices > 1 and slurm.gpus in (0, devices)
    ):
        raise PadError(
            "a sweep gives each run one device. Leave trainer.devices at 1, or on Slurm match it with slurm.gpus."
        )
    if model.init_from:
        Run.finished(model.init_from)
    if model.weights and not Path(model.weights).is_file():
        raise PadError(f"model.weights={model.weights} is not a file. Check the path.")
    if model.backbone not in (BLOCK_HEAD, BLOCK_SVM) and not model.network:
        from pad.models.backbones import check_backbone  # timm takes seconds to import

        check_backbone(model.backbone)
