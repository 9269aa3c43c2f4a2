"""litejit's interpreter, under the name that programs import."""

from litejit.runtime.compat import *  # noqa: F403
