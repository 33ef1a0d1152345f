"""A GPU for machines that have none: CPU tensors that say they are on `cuda:0`, and refuse to mix with others.

It finds tensors on the wrong device. It says nothing about CUDA's kernels, their speed or their rounding.
"""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from unittest.mock import MagicMock, patch

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "__deepcopy__"}
_INDEXING = {"__getitem__", "__setitem__"}


class PretendGPU(TorchFunctionMode):
    """Marks storages, so that views and parameters stay where their data is."""

    def __init__(self):
        super().__init__()
        self.storages, self.operations = weakref.WeakSet(), 0

    def holds(self, tensor):
        return tensor.untyped_storage() in self.storages

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        on_gpu = any(map(self.holds, tensors))
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False} if on_gpu else {}
            if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *arguments, **options)
        if name in ("numpy", "__array__") and on_gpu and not options.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "pin_memory":
            return arguments[0]
        options.pop("pin_memory", None)
        if options.get("device") is not None:
            on_gpu, options["device"] = torch.device(options["device"]).type == "cuda", "cpu"
        elif on_gpu and name not in _MAY_MIX:
            # As on a real one, single numbers may be on the CPU, and so may what indexes or fills a GPU's tensor.
            checked = tensors[:1] if name in _INDEXING else tensors
            if any(own.ndim and not self.holds(own) for own in checked):
                raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        result = function(*arguments, **options)
        if on_gpu and name != "copy_":
            self.operations += 1
            self.storages.update(own.untyped_storage() for own in tree_leaves(result) if isinstance(own, torch.Tensor))
        return result

    def _moved(self, name, tensor, *arguments, copy=False, **options):
        was_on_gpu, dtype, layout = self.holds(tensor), None, None
        if name != "to":
            device = torch.device(name)
        elif arguments and isinstance(arguments[0], torch.Tensor):
            device, dtype = torch.device("cuda" if self.holds(arguments[0]) else "cpu"), arguments[0].dtype
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **options)
        is_on_gpu = was_on_gpu if device is None else device.type == "cuda"
        result = tensor.to(
            dtype=dtype, copy=copy or is_on_gpu != was_on_gpu, memory_format=layout or torch.preserve_format
        )
        if is_on_gpu:
            self.storages.add(result.untyped_storage())
        return result


@contextmanager
def pretend_gpu(capability=(7, 5), built_for=("sm_75", "sm_90")):
    mode, submit = PretendGPU(), ThreadPoolExecutor.submit
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_arch_list": list(built_for),
        "get_device_capability": capability,
        "get_device_name": "pretend",
        "is_bf16_supported": False,
        "is_current_stream_capturing": False,
        "mem_get_info": (1 << 30, 1 << 30),
        "set_device": None,
        "empty_cache": None,
        "current_stream": MagicMock(),
        "synchronize": None,
        "stream": nullcontext(),
    }

    def in_mode(work, *arguments):  # a mode holds for one thread
        with mode:
            return work(*arguments)

    with ExitStack() as stack:
        stack.enter_context(patch.object(ThreadPoolExecutor, "submit", lambda pool, *job: submit(pool, in_mode, *job)))
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(patch.object(torch.cuda, "_lazy_init"))
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", lambda **_: None))
        stack.enter_context(patch.object(torch.cuda, "default_generators", (torch.default_generator,)))
        stack.enter_context(patch.object(DDPStrategy, "determine_ddp_device_ids", lambda _: None))
        stack.enter_context(patch.object(DDPStrategy, "setup_distributed", _meet_through_gloo))
        _forget_tables()
        stack.callback(_forget_tables)
        yield stack.enter_context(mode)


def _forget_tables():
    """The noises keep theirs for each device, and a real GPU's must not mix with those of a pretence."""
    modules = [module for name, module in sys.modules.items() if name.startswith("pad.augment.")]
    for value in (value for module in modules for value in vars(module).values()):
        if hasattr(value, "cache_clear"):
            value.cache_clear()


def _meet_through_gloo(strategy):
    strategy.set_world_ranks()
    if not torch.distributed.is_initialized():
        place = {"rank": strategy.global_rank, "world_size": strategy.world_size}
        torch.distributed.init_process_group("gloo", timeout=timedelta(minutes=2), **place)


@contextmanager
def any_gpu():
    """The real one if there is one. Gives a function whose count rises whenever the GPU works."""
    if torch.cuda.is_available():
        yield lambda: torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        return
    with pretend_gpu() as mode:
        yield lambda: mode.operations
