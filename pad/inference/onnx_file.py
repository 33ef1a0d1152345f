"""How an ONNX file carries what `pad predict` needs, and how that is taken out again.

The graph is two parts, one after the other: the first resizes a face, and the second scores it. Other programs run
both. `pad predict` runs the second alone, which also tells it why a crop is refused. It resizes with a small graph from
the metadata, which takes each stream at its own size even if the file's input is fixed.
"""

import io
import json
import os
from base64 import b64decode, b64encode
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import Any

import xxhash
from google.protobuf.message import DecodeError

from pad.errors import PadError
from pad.utils.files import check_format
from pad.utils.hardware import usable_cores

_DESCRIPTION, _DIGEST = "pad_predict", "pad_digest"  # keys of the metadata
_MAX_BYTES = 2 << 30  # protobuf's limit
_FATAL = 4  # the least severity that onnxruntime logs. Our own errors name the file and the fix.
# `onnx.ModelProto`, from its generated module alone. `import onnx` would add 0.09 s of CPU time to each `pad predict`.
_SCHEMA_FILE = Path(find_spec("onnx").origin).with_name("onnx_ml_pb2.py")  # type: ignore[arg-type, union-attr]
_ModelProto = run_path(str(_SCHEMA_FILE))["ModelProto"]


def metadata_for(graph: Any, description: dict[str, Any], first_part: tuple[int, int], ends: bytes) -> dict[str, str]:
    """The entries that the ONNX model of `graph` needs in its metadata to be `opened`.

    `first_part` counts the nodes and initializers of that part. `ends` is a model with only the inputs and outputs of
    the second.
    """
    text = json.dumps(description | {"first_part": first_part, "ends": as_text(ends)})
    return {_DESCRIPTION: text, _DIGEST: _digest(graph, text)}


def opened(path: Path) -> tuple[dict[str, Any], bytes]:
    """The description, whose values are still to be checked, and the scoring part as a model of its own.

    A damaged file raises a KeyError, RecursionError, TypeError or ValueError.
    """
    if not path.is_file():
        raise PadError(f"{path}: no such file. Write it with `pad export RUN -o {path.name}`.")
    if path.stat().st_size > _MAX_BYTES:
        raise PadError(f"{path} is over the limit of {_MAX_BYTES >> 30} GB for an ONNX file. Check the path.")
    model = _parse_model(path.read_bytes())
    metadata = {entry.key: str(entry.value) for entry in model.metadata_props}  # invalid UTF-8 is parsed as bytes
    if not model.graph.node:
        raise ValueError("it holds no graph")
    if "format" not in metadata or "modality" not in metadata:
        raise PadError(
            f"{path} was not written by `pad export`, or has lost its metadata. Export a run, or give its folder."
        )
    check_format(int(metadata["format"]), path)
    if _DESCRIPTION not in metadata:
        raise PadError(
            f"{path} is from an earlier pad, and lacks what `pad predict` needs. Write it again with "
            f"`pad export RUN -o {path.name}` and --overwrite, or give the run's folder."
        )
    if metadata.get(_DIGEST) != _digest(model.graph, metadata[_DESCRIPTION]):
        raise ValueError("its checksum is wrong")
    description = json.loads(metadata[_DESCRIPTION])
    graph, (nodes, initializers) = model.graph, description["first_part"]
    del graph.node[:nodes], graph.initializer[:initializers], graph.input[:], graph.output[:], model.metadata_props[:]
    graph.MergeFrom(_parse_model(from_text(description["ends"])).graph)
    return description, _serialized(model)


def damaged(path: Path, cause: object) -> PadError:
    shown = "".join(char for char in " ".join(str(cause).split())[:160] if char.isprintable())
    return PadError(
        f"{path} is damaged, or was changed after `pad export` wrote it ({shown}). Restore it, or export the run again "
        "with --overwrite."
    )


def as_text(content: bytes) -> str:
    return b64encode(content).decode()


def from_text(text: str) -> bytes:
    return b64decode(text, validate=True)


def _digest(graph: Any, description: str) -> str:
    """One wrong bit in a weight would change scores in silence. This finds damage, and is no signature."""
    digest = xxhash.xxh3_64(description.encode())
    for part in (*graph.node, *graph.initializer):
        digest.update(part.SerializeToString())
    return digest.hexdigest()


def _serialized(model: Any) -> bytes:
    """It takes the weights out of `model`, and writes them one at a time. Protobuf merges messages that are joined.

    Writing a transformer in one piece takes three times its size in fresh memory, and half of the time to a result.
    """
    content, weights = io.BytesIO(), model.graph.initializer
    for tensor in weights:
        content.write(_ModelProto(graph={"initializer": [tensor]}).SerializeToString())
    del weights[:]
    content.write(model.SerializeToString())
    return content.getvalue()


def _parse_model(content: bytes) -> Any:
    try:
        return _ModelProto.FromString(content)
    except DecodeError as error:
        raise ValueError("it cannot be read as ONNX") from error


def open_session(content: bytes) -> Any:
    """An `onnxruntime.InferenceSession` for a model, which several threads may run at once."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when it is first imported
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    options.intra_op_num_threads = len(usable_cores())  # it would count the machine's, and not the job's
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads would slow the decoding
    # A graph may name other files as its weights. Ours never do, so they are looked for under a path that has none.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", __file__)
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"], enable_fallback=False)
