"""Commands that use a trained model."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pad
from pad.cli.arguments import AsJson, TrainedRun, TrustCode
from pad.errors import PadError


def predict(
    run: Annotated[Path, Argument(metavar="MODEL", help="A run's folder, a checkpoint, or a file from `pad export`.")],
    inputs: Annotated[list[Path], Argument(metavar="IMAGE...", help="Images, folders, videos or manifests.")],
    detector: Annotated[str | None, Option(help="retinaface, yunet or none, in place of the model's own.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N. An ONNX file runs on the CPU.")] = "auto",
    rotate: Annotated[int | None, Option(help="Degrees clockwise, in place of the run's data.rotate.")] = None,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Decide bona_fide, attack or no_face for each image, capture or video."""
    from pad.utils.console import printable, progress

    predictor = pad.load(run, detector, device, trust_code=trust_code, rotate=rotate)
    items, errors = predictor.items(inputs), []
    for count, result in enumerate(progress(predictor.stream(items), "Predicting", len(items))):
        path, error = result["path"], result.get("error")
        if as_json:
            print(("," if count else "[") + json.dumps(result), flush=True)
        else:
            print(_format_prediction(result, printable(path)), flush=True)
        if error is not None:
            errors.append(error if path in error else f"{path}: {error}")
    if as_json:
        print("]")
    if errors:
        raise PadError("\n  ".join([f"{len(errors)} of {len(items)} inputs could not be scored:", *errors]))


def _format_prediction(result: dict[str, Any], name: str) -> str:
    score = "" if result["score"] is None else f"{result['score']:.4f}"
    probability = "" if result["probability"] is None else f"{result['probability']:.3f}"
    reason = f"  ({result['reason']})" if "reason" in result else ""
    if len(result["faces"]) > 1:
        reason += f"  ({len(result['faces'])} faces; the one at {[round(edge) for edge in result['box']]} decides)"
    return f"{result['decision']:9} {score:>9} {probability:>6}  {name}{reason}"


def export(
    run: TrainedRun,
    overrides: Annotated[list[str] | None, Argument(metavar="[data.allow=CHECKS]", help="Checks to waive.")] = None,
    output: Annotated[Path, Option("--output", "-o")] = Path("model.onnx"),
    size: Annotated[
        int | None, Option(min=16, max=4096, help="Take one crop of this side, for OpenCV and other runtimes.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is not this model's.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write one ONNX file with resizing, scaling, refusals and threshold inside, checked against PyTorch."""
    from pad.config.loading import build_config, read_overrides

    changes = read_overrides(overrides or ())
    if other_keys := sorted(changes.keys() - {"data.allow"}):
        raise PadError(f"pad export takes only the key data.allow, and got {other_keys[0]}. Remove it.")
    allowed = build_config(changes).data.allow or ()
    from pad.workflows.export.exporter import export

    difference = export(run, output, size, trust_code, allowed, overwrite)
    print(f"Wrote {output}. onnxruntime and PyTorch differ by at most {difference:.1e}.")
