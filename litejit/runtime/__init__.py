"""Running a model: an `Engine`, which all its callers share, and an `Instance` for each of them."""
