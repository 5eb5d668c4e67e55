"""Cells, routing and checks of runners, as pure functions."""
