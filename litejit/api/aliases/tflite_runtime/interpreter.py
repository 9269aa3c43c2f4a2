"""litejit's interpreter, under the name that programs import."""

from litejit.api.compat import *  # noqa: F403
