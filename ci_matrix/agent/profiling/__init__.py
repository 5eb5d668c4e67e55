"""Collects and reads what a training run leaves. A job's summary and `ci-matrix traces` share this code.

While it runs:  step > launch
Afterwards:     step > metrics, launch (the search), profile, settings, compile_logs
"""
