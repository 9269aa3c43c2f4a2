"""`litejit python`."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress

import click

from litejit.api import aliases


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option("--as-tensorflow", is_flag=True, help="Where TensorFlow is not installed, supply tensorflow.lite.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(as_tensorflow: bool, arguments: tuple[str, ...]) -> None:
    """Run Python with litejit in place of tflite_runtime, LiteRT and tf.lite.Interpreter.

    ARGUMENTS are Python's own: a script and its arguments, -m MODULE or -c CODE.
    """
    if isolating := sorted(set(_switches(arguments)) & set("EIS")):
        raise click.UsageError(f"with -{isolating[0]}, Python would not load litejit; call litejit.install() instead")
    line, environment = [sys.executable, *arguments], {**os.environ, **aliases.environment(as_tensorflow)}
    with suppress(OSError):  # on a read-only system the program runs without the report
        # Any process that opens a model removes this folder, and the first one looks for it as it ends.
        environment["LITEJIT_UNUSED"] = environment["LITEJIT_REPORT_UNUSED"] = tempfile.mkdtemp(prefix="litejit-")
    if os.name == "posix":
        os.execve(sys.executable, line, environment)  # so that signals reach the program itself
    sys.exit(subprocess.call(line, env=environment))


def _switches(arguments: Sequence[str]) -> Iterator[str]:
    """The letters of Python's own switches, which end at the script, -c or -m. -W and -X take a value."""
    remaining = iter(arguments)
    while match := re.fullmatch(r"-(?=\w)([^cmWX]*)([cmWX]?)(.*)", next(remaining, ""), re.DOTALL):
        letters, option, value = match.groups()
        yield from letters
        if option in ("c", "m"):
            return
        if option and not value:
            next(remaining, None)
