"""Collects and reads what a training run leaves. A job's summary and `ci-matrix traces` share this code."""
