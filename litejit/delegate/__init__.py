"""The compiler: it claims nodes, fuses and schedules them, and generates and loads their machine code."""
