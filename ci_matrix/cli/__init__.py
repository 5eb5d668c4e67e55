"""Thin commands, one module each. Besides the agent, the only code that prints."""
