"""Flags in the syntax of TFLite's benchmark_model, and the inputs that they describe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from litejit.api.arguments import as_input
from litejit.api.model import Model
from litejit.cli.common import Decorated
from litejit.graph import STRING, Shape, Tensor
from litejit.media import arrays
from litejit.media.samples import random_input

# Flags, with "=" after those that are not switches, and why they are refused when set. The first tune TFLite's own
# kernels, memory or printing, and have no effect.
_OTHERS = {
    """use_xnnpack use_cpu use_caching xnnpack_slinky xnnpack_runtime_flags= xnnpack_weight_cache_file_path=
    xnnpack_experimental_weight_cache_file_path= release_dynamic_tensors optimize_memory_for_large_tensors=
    enable_builtin_cast_constant_cache disable_delegate_clustering max_delegated_partitions= min_nodes_per_partition=
    first_delegate_node_index= last_delegate_node_index= delegate_serialize_dir= delegate_serialize_token=
    compiler_cache_dir= runtime_path= memory_footprint_check_interval_ms= max_profiling_buffer_entries=
    allow_dynamic_profiling_buffer_increase enable_platform_tracing output_prefix= tensor_name_display_length=
    tensor_type_display_length= alloc_type_display_length=""": None,
    "use_gpu use_nnapi use_npu use_hexagon use_coreml no_cpu external_delegate_path=": (
        "litejit has only its own delegate; for an NVIDIA GPU, use --device cuda"
    ),
    """output_proto_filepath= result_file_path= export_model_runtime_info model_runtime_info_output_file=""": (
        "litejit writes no protocol buffers; see --result_json, --output_filepath and `litejit inspect`"
    ),
}


class Command(click.Command):
    """Takes `--flag=true`, `--flag=0` or a bare `--flag` for a switch, and dashes in place of underscores."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        switches = {name for parameter in self.params if parameter.type is click.BOOL for name in parameter.opts}

        def respell(argument: str) -> str:
            name, equals, value = argument.partition("=")
            if not name.startswith("--"):
                return argument
            name = "--" + name[2:].replace("-", "_")
            return f"{name}=true" if name in switches and not equals else name + equals + value

        return super().parse_args(ctx, [respell(argument) for argument in args])


def switch(*names: str, **settings: Any) -> Callable[[Decorated], Decorated]:
    return click.option(*names, type=click.BOOL, default=False, is_flag=False, metavar="", **settings)


def other_flags(function: Decorated) -> Decorated:
    """The flags that a script may pass and that litejit has no use for. They are left out of the help."""
    for flags, reason in _OTHERS.items():
        for flag in flags.split():
            declare = click.option if flag.endswith("=") else switch
            callback = partial(_refuse, reason) if reason else None
            function = declare(f"--{flag.rstrip('=')}", expose_value=False, hidden=True, callback=callback)(function)
    return function


def _refuse(reason: str, _context: click.Context, parameter: click.Parameter, value: object) -> None:
    if value:
        raise click.BadParameter(reason, param=parameter)


def make_inputs(model: Model, layers: str, shapes: Sequence[Shape], ranges: str, files: str) -> list[np.ndarray]:
    """Random inputs, but for what --input_layer and the three flags that go with it say."""
    named = [_find(model, name) for name in layers.split(",")] if layers else model.inputs
    if shapes and len(shapes) != len(named):
        raise click.UsageError(f"--input_layer_shape has {len(shapes)} shapes for {len(named)} inputs")
    sizes = dict(zip(named, shapes, strict=False))
    bounds = dict(_range(model, text) for text in _split_ranges(ranges))
    paths = value_files(model, files)
    return [
        _read(paths[tensor], tensor, sizes.get(tensor, tensor.shape))
        if tensor in paths
        else random_input(tensor, sizes.get(tensor), bounds.get(tensor))
        for tensor in model.inputs
    ]


def value_files(model: Model, flag: str) -> dict[Tensor, Path]:
    return dict(_file(model, text) for text in flag.split(",") if text)


def _names(model: Model) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in model.inputs} | dict(zip(model.input_names, model.inputs, strict=True))


def _find(model: Model, name: str) -> Tensor:
    names = _names(model)
    if name not in names:
        raise click.UsageError(f"the model has no input {name!r}; it has {', '.join(map(repr, names))}")
    return names[name]


def _split_ranges(text: str) -> list[str]:
    """Colons separate the ranges, but also stand in names such as `input:0`."""
    entries: list[str] = []
    for piece in text.split(":") if text else ():
        if entries and entries[-1].count(",") < 2:
            entries[-1] += f":{piece}"
        else:
            entries.append(piece)
    return entries


def _range(model: Model, text: str) -> tuple[Tensor, tuple[float, float]]:
    try:
        name, low, high = text.split(",")
        return _find(model, name), (float(low), float(high))
    except ValueError:
        raise click.UsageError(f"--input_layer_value_range takes NAME,LOW,HIGH, not {text!r}") from None


def _file(model: Model, text: str) -> tuple[Tensor, Path]:
    text = text.replace("::", ":")  # benchmark_model's way to write a colon in a name
    names = [name for name in _names(model) if text.startswith(f"{name}:")]
    name = max(names, key=len, default=text.partition(":")[0])
    return _find(model, name), Path(text[len(name) + 1 :])


def _read(path: Path, tensor: Tensor, shape: Shape) -> np.ndarray:
    if path.suffix == ".npy":
        return as_input(np.asarray(arrays.read(path)), tensor)
    data, size = path.read_bytes(), int(np.prod(shape)) * tensor.dtype.itemsize
    if tensor.dtype == STRING:  # one message, or strings with zero bytes between them
        strings = [data] if path.suffix == ".pb" else data.removesuffix(b"\0").split(b"\0")
        if len(strings) != np.prod(shape):
            raise ValueError(f"{path} has {len(strings):,} strings, but the input has shape {list(shape)}")
        return np.array(strings, STRING).reshape(shape)
    if len(data) != size:
        raise ValueError(f"{path} has {len(data):,} bytes, but {tensor.dtype}{list(shape)} takes {size:,}")
    return np.frombuffer(data, tensor.dtype).reshape(shape)
