"""Turns users' files into a typed model, with located errors. The flow starts in load.py."""
