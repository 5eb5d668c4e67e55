"""The software that a Dockerfile, a command or an installation holds. Standard library of Python 3.8 only."""
