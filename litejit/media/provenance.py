"""What litejit records in the files that it writes: a JSON object in the model's metadata, which runtimes pass over."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from litejit.graph import Module

_KEY = "litejit"


def read(module: Module) -> dict[str, Any]:
    try:
        return dict(json.loads(bytes(module.metadata.get(_KEY, b"{}"))))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the model's metadata {_KEY!r} is damaged: it is not a JSON object") from error


def is_seeded(module: Module) -> bool:
    """Whether this is a built-in model with random weights, whose results mean nothing."""
    return module.description.endswith(" with seeded weights")


def add(module: Module, **entries: Any) -> Module:
    return replace(module, metadata={**module.metadata, _KEY: json.dumps(read(module) | entries).encode()})
