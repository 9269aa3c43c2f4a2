"""`python -m litejit`."""

from litejit.cli import main

main(prog_name="litejit")
