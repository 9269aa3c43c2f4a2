"""What programs call: `load`, `Interpreter` and `export`. These check arguments and leave the work to the runtime."""
