"""`trainer.compile`. On a CPU, the graphs are traced as always, and then run without generating kernels."""

import pickle

import pytest
import torch
from lightning import Trainer
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from pad.callbacks import CompileNetwork
from pad.callbacks.compiling import CompiledForward
from pad.datamodules import NIRDataModule
from pad.errors import PadError
from pad.models import build_network
from pad.tasks import LivenessTask
from tests.support import needs_gpu, train_tiny, weights_of

COMPILED = "trainer.compile=true"
SGD = "optim.optimizer={class_path: torch.optim.SGD}"  # Adam would blow up the rounding of a gradient that is 0


class Killed(BaseException):
    pass


@pytest.fixture
def compiler(monkeypatch):
    """It counts the graphs that are compiled and their calls. A break in a graph raises."""
    torch.compiler.reset()
    counter, compile_ = CompileCounterWithBackend("eager"), torch.compile
    counter.calls = 0

    def backend(graph, inputs):
        run = counter(graph, inputs)

        def counted(*arguments):
            counter.calls += 1
            return run(*arguments)

        return counted

    def cheaply(function, mode, **options):
        assert mode == "reduce-overhead"
        return compile_(function, backend=backend, fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", cheaply)
    yield counter
    torch.compiler.reset()


def steps_of(run):
    return run.read("training")["history"][-1]["step"]


def test_one_graph_serves_all_epochs_noises_and_runs_and_gives_the_eager_weights(nir_manifest, tmp_path, compiler):
    def train(name, *settings):
        settings = (SGD, "model.freeze=1", "model.noise_head=true", *settings)
        return train_tiny("nir", nir_manifest, tmp_path / name, *settings)

    eager = train("eager")
    assert compiler.frame_count == 0
    compiled = train("compiled", COMPILED)
    assert compiler.calls == steps_of(compiled) - 9  # the tenth step is the first with BatchNorm's usual momentum
    # A traced graph rounds some gradients differently in their last bit.
    torch.testing.assert_close(weights_of(compiled), weights_of(eager), rtol=1e-4, atol=1e-5)
    assert compiled.identity.id != eager.identity.id

    calls = compiler.calls
    other = train("other", COMPILED, "seed=1", "split.seed=1", "augment.policy=noise", "optim.lr=0.01")
    assert (compiler.frame_count, compiler.calls) == (1, calls + steps_of(other) - 9)


def test_the_block_head_is_one_graph_too(mwir_manifest, tmp_path, compiler):
    eager = train_tiny("mwir", mwir_manifest, tmp_path / "eager", "data.batch_size=4")
    compiled = train_tiny("mwir", mwir_manifest, tmp_path / "compiled", "data.batch_size=4", COMPILED)
    assert (compiler.frame_count, compiler.calls) == (1, steps_of(compiled) - 9)
    torch.testing.assert_close(weights_of(compiled), weights_of(eager), rtol=0, atol=0)


def test_each_image_size_is_compiled_once_whatever_its_strides(compiler):
    network, compiled, sides = torch.nn.Conv2d(1, 1, 3), CompiledForward(), range(4, 14)
    for layout in (torch.contiguous_format, torch.channels_last):
        for side in sides:  # more than the compiler's own limit of 8
            images = torch.empty(2, 1, side, side, memory_format=layout).uniform_()
            torch.testing.assert_close(compiled(network, images), network(images))
    assert (compiler.frame_count, compiler.calls) == (len(sides), 2 * len(sides))


def test_the_first_layer_stays_in_float32_under_mixed_precision(compiler):
    network, images = build_network("test_efficientnet", pretrained=False), torch.rand(4, 1, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(CompiledForward()(network, images), network(images))


def test_a_compiler_that_fails_names_the_key():
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    with pytest.raises(PadError, match=r"no C\+\+ compiler.*trainer.compile=false"):
        CompiledForward(backend=broken)(torch.nn.Conv2d(1, 1, 3), torch.rand(2, 1, 4, 4))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_a_trainer_of_ones_own_can_compile(nir_manifest, compiler):
    task = LivenessTask("test_efficientnet", pretrained=False)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    keys = list(task.state_dict())
    trainer = Trainer(accelerator="cpu", max_steps=12, callbacks=[CompileNetwork()], **quiet)
    trainer.fit(task, NIRDataModule(nir_manifest, image_size=32, batch_size=8))
    pickle.loads(pickle.dumps(task.network))
    task.train()(torch.rand(5, 1, 32, 32))  # afterwards, the task is as it was
    assert (compiler.frame_count, compiler.calls, list(task.state_dict())) == (1, 3, keys)


@needs_gpu
@pytest.mark.parametrize("batches", [1, 2])
def test_cuda_graphs_give_the_eager_weights(batches, nir_manifest, tmp_path, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(1), replay(graph))[1])
    settings = ["trainer.accelerator=gpu", "trainer.precision=32", SGD, "optim.lr=0.02", "trainer.max_epochs=4"]
    settings += [f"trainer.accumulate_grad_batches={batches}", "model.freeze=1"]
    counters.clear()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        eager = train_tiny("nir", nir_manifest, tmp_path / "eager", *settings)
        compiled = train_tiny("nir", nir_manifest, tmp_path / "compiled", *settings, COMPILED)
    assert not counters["inductor"]["cudagraph_skips"]
    assert len(replays) >= 2 * (steps_of(compiled) - 12)  # forward and backward
    torch.testing.assert_close(weights_of(compiled), weights_of(eager), rtol=2e-3, atol=2e-4)


@needs_gpu
def test_a_compiled_run_resumes_exactly_on_a_gpu(nir_manifest, tmp_path, monkeypatch):
    def kill_in_third_epoch(task):
        if task.current_epoch == 2:
            raise Killed

    settings = ["trainer.accelerator=gpu", "trainer.deterministic=warn", "trainer.max_epochs=3", COMPILED]
    whole = train_tiny("nir", nir_manifest, tmp_path / "whole", *settings)
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(LivenessTask, "on_train_epoch_start", kill_in_third_epoch)
        train_tiny("nir", nir_manifest, tmp_path / "resumed", *settings)
    resumed = train_tiny("nir", nir_manifest, tmp_path / "resumed", *settings)
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
