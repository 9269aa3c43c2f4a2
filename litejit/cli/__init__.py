"""The `litejit` command. Each subcommand is the `command` of the module of its name, imported only when it runs."""

from __future__ import annotations

import codecs
import gc
import io
import sys
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

import click

COMMANDS = {
    "run": "Run a model on photos, sounds or arrays.",
    "evaluate": "Score models on labelled data, or against each other.",
    "classify": "Name what is in photos, with a pretrained MobileNet.",
    "inspect": "Show a model's inputs, outputs, partitions and code.",
    "benchmark": "Time a model, or all the built-in ones.",
    "verify": "Check each compiled node against the reference.",
    "quantize": "Turn a float model into one with integer weights.",
    "build": "Write a MobileNet as a .tflite file.",
    "export": "Compile a model into an object file for C, or into WebAssembly.",
    "python": "Run a TFLite program on litejit, unchanged.",
    "cache": "Show or clear the cache of compiled models.",
}

_IN_ASCII = {"µ": "u", "±": "+-"}


def _respell(error: UnicodeError) -> tuple[str, int]:
    """A codec's error handler: what an output's encoding lacks is written in ASCII, or else as an escape."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    return _IN_ASCII.get(character) or ascii(character)[1:-1], error.start + 1


def _import_uncollected(name: str) -> ModuleType:
    """What imports make lives until exit, and the garbage collector's passes over it are a fifth of a short command."""
    if "numpy" in sys.modules:  # a host program has objects of its own, which must not be frozen
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _import_uncollected(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's, for a phone's 108 megapixels
        codecs.register_error(__name__, _respell)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors=__name__)
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):  # click's own, though of the types below
            raise
        except (ValueError, RuntimeError, OSError, MemoryError) as error:
            from litejit.media.text import printable

            raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="litejit")
def main() -> None:
    """A fast, bit-exact runtime for .tflite models."""
