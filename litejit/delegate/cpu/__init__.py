"""The CPU back end: it fuses and schedules nodes, and generates, loads and runs their machine code."""
