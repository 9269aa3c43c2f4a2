"""The checks behind `litejit verify`."""
