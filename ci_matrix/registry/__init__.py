"""Asks an image registry what an image holds."""
