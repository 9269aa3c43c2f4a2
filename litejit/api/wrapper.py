"""What an Interpreter holds. As its `_interpreter`, it has the methods of TFLite's C++ that programs reach for."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from litejit.api import details
from litejit.api.subgraph import Subgraph
from litejit.runtime.engine import Engine, open_engine
from litejit.runtime.instance import Instance
from litejit.runtime.locks import Locked


def thread_count(num_threads: int | None) -> int:
    """As TFLite documents it: None and 0 mean one thread, and -1 leaves the choice to us."""
    if num_threads is not None and not isinstance(num_threads, Integral):
        raise ValueError(f"num_threads must be an integer, not {num_threads!r}")
    return int(num_threads or 1)


def _detail(key: str) -> Any:
    return lambda self, index, subgraph_index=0: self.tensor_details(index, subgraph_index)[key]


class Wrapper(Locked):
    def __init__(self, engine: Engine, keep_all: bool) -> None:
        self.instance, self._keep_all = Instance(engine), keep_all
        self.main = Subgraph(self.instance, 0, keep_all)
        self._subgraphs = {0: self.main}
        self.views: set[int] = set()  # one for each array from `Interpreter.tensor` that is alive
        self.renew_lock()

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            if not 0 <= operator.index(index) < self.NumSubgraphs():
                raise ValueError(f"there is no subgraph {index}; the model has {self.NumSubgraphs()}")
            self._subgraphs.setdefault(index, Subgraph(self.instance, int(index), self._keep_all))
        return self._subgraphs[index]

    def tensor_details(self, index: int, subgraph_index: int = 0) -> details.Details:
        subgraph = self.subgraph(subgraph_index)
        return details.tensor_details(subgraph, subgraph.tensor(int(index)))

    def node_details(self, index: int) -> details.Details:
        entries = details.operators(self.main)
        if not 0 <= int(index) < len(entries):
            raise ValueError(f"there is no node {index}; the indices go from 0 to {len(entries) - 1}")
        return details.operator_details(int(index), *entries[int(index)])

    def ensure_safe(self) -> None:
        if self.views:
            raise RuntimeError(
                "an array from tensor(), or a slice of one, is still alive; "
                "keep the function that tensor() gives rather than its result, or use get_tensor()"
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None, "views": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.renew_lock()

    def AllocateTensors(self, subgraph_index: int = 0) -> None:
        self.ensure_safe()
        with self.lock:
            self.subgraph(subgraph_index).allocate()

    def ResizeInputTensor(
        self, index: int, shape: Sequence[int], strict: bool = False, subgraph_index: int = 0
    ) -> None:
        self.ensure_safe()
        if (sizes := np.array(shape, np.int64)).ndim != 1:
            raise ValueError(f"a shape is a flat list of sizes, not {shape!r}")
        with self.lock:
            self.subgraph(subgraph_index).resize(index, tuple(sizes.tolist()), strict)

    def SetTensor(self, index: int, value: ArrayLike, subgraph_index: int = 0) -> None:
        with self.lock:
            self.subgraph(subgraph_index).set(index, value)

    def Invoke(self, subgraph_index: int = 0) -> None:
        self.ensure_safe()
        with self.lock:
            self.subgraph(subgraph_index).invoke()

    def GetTensor(self, index: int, subgraph_index: int = 0) -> Any:
        with self.lock:
            subgraph = self.subgraph(subgraph_index)
            for caller in sorted(self._subgraphs.values(), key=lambda other: -other.invoked_at):
                subgraph.follow(caller)
            return subgraph.get(index)

    def ResetVariableTensors(self) -> None:
        with self.lock:
            self.instance.reset(0)

    def SetNumThreads(self, num_threads: int) -> None:
        with self.lock:
            engine = self.instance.engine
            self.instance.use(open_engine(engine.file, replace(engine.options, threads=thread_count(num_threads))))
            for subgraph in self._subgraphs.values():
                subgraph.rebuild()

    def GetSignatureDefs(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(sorted(signature.inputs.items())), "outputs": dict(sorted(signature.outputs.items()))}
            for key, signature in self.instance.engine.outline.signatures.items()
        }

    def NumSubgraphs(self) -> int:
        return len(self.instance.engine.outline.graphs)

    def NumTensors(self, subgraph_index: int = 0) -> int:
        return len(self.subgraph(subgraph_index).graph.tensors)

    def NumNodes(self) -> int:
        return len(details.operators(self.main))

    def InputIndices(self) -> np.ndarray:
        return details.indices(self.main.declared.inputs)

    def OutputIndices(self) -> np.ndarray:
        return details.indices(self.main.declared.outputs)

    def NodeName(self, index: int) -> str:
        return self.node_details(index)["op_name"]

    def NodeInputs(self, index: int) -> np.ndarray:
        return self.node_details(index)["inputs"]

    def NodeOutputs(self, index: int) -> np.ndarray:
        return self.node_details(index)["outputs"]

    TensorName, TensorType, TensorQuantization = _detail("name"), _detail("dtype"), _detail("quantization")
    TensorSize, TensorSizeSignature = _detail("shape"), _detail("shape_signature")

    def TensorQuantizationParameters(self, index: int, subgraph_index: int = 0) -> tuple[Any, ...]:
        return tuple(self.tensor_details(index, subgraph_index)["quantization_parameters"].values())
