"""What runs on the accelerator machine. Standard library of Python 3.8 only."""
