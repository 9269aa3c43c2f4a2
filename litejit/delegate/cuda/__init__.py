"""The back end for NVIDIA GPUs. Nothing imports it until a model is loaded for one."""
