"""A whole module on the NumPy references, just as the file has it."""

from litejit.runtime.engine import open_engine
from litejit.runtime.file import open_file
from litejit.runtime.instance import Instance
from litejit.runtime.options import Options


class Reference:
    """Runs the main graph of a module, and keeps its variables from call to call. Every error is a ValueError."""

    def __init__(self, module):
        self._instance = Instance(open_engine(open_file(module), Options(reference=True)))

    def __call__(self, *arrays):
        return self._instance.call(0, arrays)
