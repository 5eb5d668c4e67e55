"""The run record: its model, and reading and writing it. Standard library of Python 3.8 only."""
