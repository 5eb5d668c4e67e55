"""Cells and routing: pure functions."""
