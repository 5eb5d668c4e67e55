"""A plan to workflow text."""
