"""Python imports this as it starts, wherever `aliases.environment` has put this folder on the search path."""

import atexit
import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _report_unused(marker: str, process: int) -> None:
    if os.getpid() == process and os.path.isdir(marker):
        os.rmdir(marker)
        sys.stderr.write("litejit: the program ended without having opened a model with litejit\n")


sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if find_spec("litejit"):  # a program may start another Python, which lacks it
    import_module("litejit.api.aliases").install(os.environ.get("LITEJIT_AS_TENSORFLOW") == "1")
if _marker := os.environ.pop("LITEJIT_REPORT_UNUSED", None):  # in the first process of `litejit python` only
    atexit.register(_report_unused, _marker, os.getpid())

_this = sys.modules.pop(__name__)
sys.modules[__name__] = import_module(__name__) if find_spec(__name__) else _this  # the one that this one hid
