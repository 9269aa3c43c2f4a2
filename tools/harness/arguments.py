"""The command-line options and the models that several tools take."""

import functools
from pathlib import Path

import click

from litejit import models

from .measure import APIS, Setup

threads = click.option("--threads", type=click.IntRange(min=1), default=1, show_default=True)
quick = click.option("--quick", is_flag=True, help="Fewer and shorter runs: to see that it works, not to quote.")
shared = click.option("--shared", envvar="LITEJIT_SHARED", required=True, type=click.Path(exists=True, path_type=Path))

MOBILENETS = [f"mobilenet_{x}" for x in ("v1_qs8", "v1_qu8", "v2_qs8", "v2_qu8", "v3_large_qs8", "v3_small_qs8")]


def parts(*functions):
    """Lets the user choose among a tool's parts, which the command gets as a list in its argument `parts`."""
    named = {function.__name__: function for function in functions}
    return click.option(
        "--part",
        "parts",
        type=click.Choice(list(named)),
        multiple=True,
        default=list(named),
        callback=lambda context, option, names: [named[name] for name in names],
        help="Leave out the other parts.",
    )


def setup(command):
    """Gives a command the options of a `Setup`, as its argument `setup`."""

    @threads
    @click.option("--batch", type=click.IntRange(min=1), help="Replace the first size of every input.")
    @click.option("--api", type=click.Choice(APIS, case_sensitive=False), default="load")
    @click.option("--precision", type=click.Choice(["float32", "half"]), default="float32")
    @click.option("--reference", is_flag=True, help="Time litejit's NumPy reference too.")
    @click.option("--device", default="cpu", help="With cuda, the inputs are on the GPU and the peer is PyTorch.")
    @click.option("--compile/--no-compile", default=True, help="Whether PyTorch is timed with torch.compile too.")
    @quick
    @functools.wraps(command)
    def with_setup(threads, batch, api, precision, reference, device, compile, quick, **rest):
        if api != "load" and precision != "float32":
            raise click.UsageError("--precision half needs --api load")
        if api == "CompiledModel" and device != "cpu":
            raise click.UsageError("--api CompiledModel runs on the CPU")
        return command(setup=Setup(threads, batch, api, precision, quick, reference, device, compile), **rest)

    return with_setup


class Model(click.ParamType):
    """A .tflite file or a built-in model's name."""

    name = "model"

    def convert(self, value, param, ctx):
        if not (Path(value).is_file() or models.is_name(value)):
            self.fail(f"{value!r} is neither a file nor the name of a built-in model", param, ctx)
        return value


def content(model: str) -> bytes:
    return Path(model).read_bytes() if Path(model).is_file() else models.build(model)


def title(model: str) -> str:
    return Path(model).name.removesuffix(".tflite")
