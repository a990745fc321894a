"""Writes an exported policy as ONNX."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram

Step: TypeAlias = Callable[[dict[str, Tensor], dict[str, Tensor]], tuple[dict[str, Tensor], dict[str, Tensor]]]


def as_onnx(program: ExportedProgram, metadata: Mapping[str, Any], actions: Sequence[str]) -> tuple[bytes, Step]:
    """Return the file's content, and a function that runs it in onnxruntime."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError("export_policy: ONNX needs more packages: pip install onnxscript onnxruntime") from error
    states = list(metadata["state"])
    inputs = [*metadata["inputs"], *states]
    # In ONNX, an output cannot have the name of an input.
    outputs = [f"next.{name}" if name in inputs else name for name in (*actions, *states)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        converted = torch.onnx.export(program, input_names=inputs, output_names=outputs, dynamo=True, verbose=False)
    assert converted is not None
    for node in converted.model.graph.all_nodes():  # They would put the exporting machine's paths into the file.
        node.metadata_props.clear()
    converted.model.metadata_props["rlcore.json"] = json.dumps(metadata)
    content: bytes = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(given: dict[str, Tensor], state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        found = session.run(outputs, {name: x.numpy() for name, x in {**given, **state}.items()})
        results = map(torch.from_numpy, found)
        return {name: next(results) for name in actions}, {name: next(results) for name in states}

    return content, run
