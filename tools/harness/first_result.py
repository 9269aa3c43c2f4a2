"""Run in a new process by `process.first_result`: load a model, call it once, and print what that took.

It imports nothing but the runtime under test, so that its time and memory are a user's.
"""

import importlib
import json
import re
import sys
import time
from pathlib import Path


def memory(field: str) -> int:
    """The bytes that Linux reports for this process under VmRSS (resident now) or VmHWM (at the peak)."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def answer(seconds: float) -> None:
    """Print the fields of a `process.Start`."""
    print(json.dumps({"seconds": seconds, "peak": memory("VmHWM"), "resident": memory("VmRSS")}))


def main(module: str, path: str, threads: str, batches: str) -> None:
    """After the first result, it runs each batch size from 2 to `batches`."""
    import numpy as np

    interpreter_class = importlib.import_module(module).Interpreter
    start = time.perf_counter()
    interpreter = interpreter_class(model_path=path, num_threads=int(threads))
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], np.zeros(details["shape"], details["dtype"]))
    interpreter.invoke()
    for details in interpreter.get_output_details():
        interpreter.get_tensor(details["index"])
    seconds = time.perf_counter() - start
    for rows in range(2, int(batches) + 1):
        for details in interpreter.get_input_details():
            interpreter.resize_tensor_input(details["index"], [rows, *details["shape"][1:]])
        interpreter.allocate_tensors()
        interpreter.invoke()
    answer(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
