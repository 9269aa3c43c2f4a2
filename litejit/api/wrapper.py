"""`Interpreter._interpreter`: the methods of TFLite's C++ wrapper that programs reach for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from litejit.api.interpreter import Interpreter


class Wrapper:
    def __init__(self, interpreter: Interpreter) -> None:
        self._owner = interpreter
        self.AllocateTensors = interpreter.allocate_tensors
        self.Invoke = interpreter.invoke
        self.SetTensor = interpreter.set_tensor
        self.GetTensor = interpreter.get_tensor
        self.ResizeInputTensor = interpreter.resize_tensor_input
        self.ResetVariableTensors = interpreter.reset_all_variables
        self.GetSignatureDefs = interpreter._get_full_signature_list
        self.NumSubgraphs = interpreter.num_subgraphs
        self.SetNumThreads = interpreter._set_threads

    def InputIndices(self) -> np.ndarray:
        return np.array([entry["index"] for entry in self._owner.get_input_details()], np.int32)

    def OutputIndices(self) -> np.ndarray:
        return np.array([entry["index"] for entry in self._owner.get_output_details()], np.int32)

    def NumNodes(self) -> int:
        return len(self._owner._get_ops_details())

    def NodeName(self, index: int) -> str:
        return self._owner._get_op_details(index)["op_name"]

    def NodeInputs(self, index: int) -> np.ndarray:
        return self._owner._get_op_details(index)["inputs"]

    def NodeOutputs(self, index: int) -> np.ndarray:
        return self._owner._get_op_details(index)["outputs"]

    def NumTensors(self, subgraph_index: int = 0) -> int:
        return len(self._owner._subgraph(subgraph_index).graph.tensors)

    def TensorName(self, index: int, subgraph_index: int = 0) -> str:
        return self._owner._get_tensor_details(index, subgraph_index)["name"]

    def TensorType(self, index: int, subgraph_index: int = 0) -> type[np.generic]:
        return self._owner._get_tensor_details(index, subgraph_index)["dtype"]

    def TensorSize(self, index: int, subgraph_index: int = 0) -> np.ndarray:
        return self._owner._get_tensor_details(index, subgraph_index)["shape"]

    def TensorSizeSignature(self, index: int, subgraph_index: int = 0) -> np.ndarray:
        return self._owner._get_tensor_details(index, subgraph_index)["shape_signature"]

    def TensorQuantization(self, index: int, subgraph_index: int = 0) -> tuple[float, int]:
        return self._owner._get_tensor_details(index, subgraph_index)["quantization"]

    def TensorQuantizationParameters(self, index: int, subgraph_index: int = 0) -> tuple[Any, ...]:
        return tuple(self._owner._get_tensor_details(index, subgraph_index)["quantization_parameters"].values())
