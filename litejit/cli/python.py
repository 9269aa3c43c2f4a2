"""`litejit python`."""

import os
import subprocess
import sys

import click

from litejit.api import aliases


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    """Run Python with litejit in place of tflite_runtime.interpreter and ai_edge_litert.interpreter.

    ARGUMENTS are Python's own: a script and its arguments, -m MODULE or -c CODE.
    """
    search_path = os.pathsep.join(filter(None, (aliases.FOLDER, os.environ.get("PYTHONPATH"))))
    line, environment = [sys.executable, *arguments], {**os.environ, "PYTHONPATH": search_path}
    if os.name == "posix":
        os.execve(sys.executable, line, environment)  # so that signals reach the program itself
    sys.exit(subprocess.call(line, env=environment))
