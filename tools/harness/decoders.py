"""A language model's prefill and decode steps, through signature runners or with the cache fed back.

As a script it generates some tokens in a new process, and prints what that took. So it imports only NumPy and the
runtime under test.
"""

import importlib
import sys
import time

import numpy as np

from .first_result import answer

RUNTIMES = {"LiteRT": "ai_edge_litert.interpreter", "runners": "litejit", "fed back": "litejit"}
_TOKENS = 32  # that the script generates


class Runners:
    def __init__(self, module, path: str, prefill: str, threads: int) -> None:
        interpreter = module.Interpreter(model_path=path, num_threads=threads)
        self._prefill, self._decode = map(interpreter.get_signature_runner, (prefill, "decode"))
        details = self._prefill.get_input_details()
        self.cache = {name: np.zeros(x["shape"], x["dtype"]) for name, x in details.items() if "cache" in name}

    def prefill(self, **inputs: np.ndarray) -> None:
        self.cache = self._prefill(**inputs, **self.cache)

    def decode(self, **inputs: np.ndarray) -> np.ndarray:
        self.cache = self._decode(**inputs, **self.cache)
        return self.cache.pop("logits")


class FedBack:
    def __init__(self, module, path: str, prefill: str, threads: int) -> None:
        options = {"threads": threads, "feedback": module.Feedback()}
        self.prefill, self.decode = (module.load(path, signature=name, **options) for name in (prefill, "decode"))


def open_decoder(runtime: str, path: str, length: int, threads: int = 1) -> Runners | FedBack:
    """`length` is the number of tokens that the prefill signature takes."""
    kind = FedBack if runtime == "fed back" else Runners
    return kind(importlib.import_module(RUNTIMES[runtime]), path, f"prefill_{length}", threads)


def at(position: int, tokens, mask: int = 0) -> dict[str, np.ndarray]:
    """The inputs for these tokens, from that position on. `mask` is the length of the mask, if that is one of them."""
    inputs = {"tokens": np.int32([tokens]), "input_pos": np.arange(position, position + len(tokens), dtype=np.int32)}
    if mask:
        inputs["mask"] = np.float32([[np.where(np.arange(mask) <= inputs["input_pos"][:, None], 0, -np.inf)]])
    return inputs


def main(runtime: str, path: str, length: int, mask: int, threads: int) -> None:
    importlib.import_module(RUNTIMES[runtime]).Interpreter  # noqa: B018
    start = time.perf_counter()
    decoder = open_decoder(runtime, path, length, threads)
    decoder.prefill(**at(0, range(length), mask))
    token = decoder.decode(**at(length, [0], mask)).argmax()
    seconds = time.perf_counter() - start
    for position in range(length + 1, length + _TOKENS):
        token = decoder.decode(**at(position, [token], mask)).argmax()
    answer(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
