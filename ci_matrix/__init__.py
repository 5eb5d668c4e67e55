"""Nightly tests on your own accelerators, with GitHub Actions."""

__version__ = "0.1.0"
