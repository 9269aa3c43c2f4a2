"""Whether a compiled model gives its reference's results, through each interface and on several thread counts."""

from collections.abc import Iterator

import numpy as np

from litejit.format import read
from litejit.graph import STRING
from litejit.ops import tolerances

from . import measure

_THREADS = {"load": 1, "Interpreter": 3, "CompiledModel": 16}


def faults(content: bytes, inputs: list[np.ndarray]) -> Iterator[str]:
    module = read(content)
    graph, shares = module.main, tolerances.tolerances(module, module.main)
    wanted = _listed(measure.reference_call(content, inputs, measure.Setup())())
    for api, threads in _THREADS.items():
        if api == "CompiledModel" and any(x.dtype == STRING for x in (*graph.inputs, *graph.outputs)):
            continue
        where = f"{api} on {threads} thread{'s' * (threads > 1)}"
        try:
            found = _listed(measure.litejit_call(content, inputs, measure.Setup(threads, api=api))())
        except (RuntimeError, ValueError) as error:
            yield f"{where}: {error}"
            continue
        for y, ours, theirs in zip(graph.outputs, found, wanted, strict=True):
            error = (
                tolerances.errors(ours.ravel(), theirs.ravel()).max(initial=0) if ours.size == theirs.size else np.inf
            )
            if error > (limit := tolerances.allowance(y, theirs, shares.get(y, tolerances.EXACT))):
                yield f"{where}: {y} is off by {error:.3g}, where {limit:.3g} is allowed"


def _listed(outputs: object) -> list[np.ndarray]:
    return [np.asarray(y) for y in (outputs if isinstance(outputs, list | tuple) else [outputs])]
