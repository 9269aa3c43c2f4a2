"""The table of which operators the CPU claims, and how each becomes steps."""

from __future__ import annotations

from collections.abc import Sequence

from litejit.delegate.common.rules import Rules
from litejit.delegate.cpu.steps import Step

RULES = Rules[Sequence[Step]]()
lowers = RULES.lowers
