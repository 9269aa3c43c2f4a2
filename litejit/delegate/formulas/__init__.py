"""Arithmetic in the DSL that every back end shares. A chain of elementwise nodes becomes one expression of it."""
