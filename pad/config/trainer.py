"""Every argument of Lightning's `Trainer` as a setting, and `compile`, which is our own.

They are listed, and a test compares them with its signature, because importing Lightning to report a typing mistake
would take seconds. The list also says which of them change a result.
"""

from dataclasses import dataclass
from math import inf
from typing import Any

from pad.utils.validation import neutral_setting, setting

_BATCHES = (1e-9, inf)
_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")


@dataclass
class TrainerSettings:
    max_epochs: int | None = setting(
        None, "Epochs to train. If null, 4 to 8, aiming at about 5,000 steps.", limits=(1, inf)
    )
    max_steps: int = setting(-1, "Stop after this many steps; -1 for no limit.", limits=(-1, inf))
    max_time: str | None = setting(None, "End training after this long, as `DD:HH:MM:SS`.")
    min_epochs: int | None = setting(None, "No callback stops training before this many epochs.", limits=(0, inf))
    min_steps: int | None = setting(None, "No callback stops training before this many steps.", limits=(0, inf))
    callbacks: list[Any] | None = setting(
        None, "Callbacks to run beside pad's own, as components.", is_component=True, home="lightning.pytorch.callbacks"
    )
    logger: list[Any] | None = neutral_setting(
        None,
        "Loggers to run beside W&B, as components. `true` gives a `CSVLogger`.",
        is_component=True,
        home="lightning.pytorch.loggers",
    )
    accelerator: str = neutral_setting("auto", "Where to train.", choices=("auto", "cpu", "gpu", "cuda"))
    devices: Any = setting(1, "GPUs or CPU processes on each node: a count, a list of GPUs, or `auto` for all GPUs.")
    num_nodes: int = setting(1, "Machines that train together.", limits=(1, 1024))
    strategy: Any = neutral_setting(
        "auto",
        "A name or a component; `auto` is DDP on several devices.",
        choices=_STRATEGIES,
        is_component=True,
        home="lightning.pytorch.strategies",
    )
    precision: str = setting(
        "auto",
        "The precision of training. `auto` is bf16 on GPUs that have it, and for a frozen backbone on such CPUs too. "
        "Scoring is always float32.",
        choices=("auto", "32", "32-true", "bf16-mixed", "16-mixed"),
    )
    compile: bool = setting(False, "Train the network through `torch.compile`, with CUDA graphs on a GPU.")
    plugins: list[Any] | None = setting(
        None, "Plugins, as components.", is_component=True, home="lightning.pytorch.plugins"
    )
    sync_batchnorm: bool = setting(False, "Share BatchNorm's statistics between GPUs.")
    limit_train_batches: Any = setting(1.0, "Training batches to use: a count, or a share as a float.", limits=_BATCHES)
    limit_val_batches: Any = setting(
        1.0, "The same for validation. The threshold always uses all batches.", limits=_BATCHES
    )
    limit_test_batches: Any = neutral_setting(
        1.0, "The same for the test that callbacks see. The result always uses all batches.", limits=_BATCHES
    )
    limit_predict_batches: Any = neutral_setting(
        1.0, "The same for prediction. A run does not use it.", limits=_BATCHES
    )
    overfit_batches: Any = setting(0.0, "Train and validate on only this many batches.", limits=(0, inf))
    fast_dev_run: Any = setting(False, "Try one batch, or this many, with no checkpoints or loggers.")
    check_val_every_n_epoch: int | None = setting(
        1, "Epochs between validations. A run also validates at its end.", limits=(1, inf)
    )
    val_check_interval: Any = setting(None, "Validate within an epoch: a count of batches, or a share.")
    num_sanity_val_steps: int = neutral_setting(0, "Validation batches to try before training.", limits=(-1, inf))
    accumulate_grad_batches: int = setting(1, "Batches per optimiser step.", limits=(1, inf))
    gradient_clip_val: float | None = setting(None, "Largest gradient norm.", limits=(0, inf))
    gradient_clip_algorithm: str | None = setting(None, "What `gradient_clip_val` limits.", choices=("norm", "value"))
    deterministic: Any = setting(False, "Use only deterministic GPU kernels: `true`, `false` or `warn`.")
    benchmark: bool | None = neutral_setting(
        None, "Let cuDNN pick its fastest kernels; on if null, unless deterministic."
    )
    log_every_n_steps: int | None = neutral_setting(
        None, "Steps between logs. If null, a run logs about 200 times, and at least every 50 steps.", limits=(1, inf)
    )
    enable_progress_bar: bool = neutral_setting(True, "Show a bar on a terminal.")
    enable_model_summary: bool = neutral_setting(False, "Print the network's layers.")
    enable_checkpointing: bool = neutral_setting(True, "Keep `last.ckpt`, without which a run cannot resume.")
    enable_autolog_hparams: bool = neutral_setting(True, "Give your loggers the hyperparameters.")
    profiler: Any = neutral_setting(
        None,
        "A name or a component.",
        choices=("simple", "advanced", "pytorch"),
        is_component=True,
        home="lightning.pytorch.profilers",
    )
    detect_anomaly: bool = neutral_setting(False, "Find the operation that gives NaN, slowly.")
    inference_mode: bool = neutral_setting(True, "Test under `torch.inference_mode`.")
    use_distributed_sampler: bool = neutral_setting(True, "It has no effect: pad's loaders share out the samples.")
    reload_dataloaders_every_n_epochs: int = neutral_setting(0, "Ask for new loaders this often.", limits=(0, inf))
    default_root_dir: str | None = neutral_setting(
        None, "The folder for your loggers' files. If null, the run's folder.", is_path=True
    )
    model_registry: str | None = neutral_setting(None, "It has no effect: a run uploads no checkpoint.")
    barebones: bool = neutral_setting(False, "It must stay off, since the best epoch is chosen from what is logged.")
