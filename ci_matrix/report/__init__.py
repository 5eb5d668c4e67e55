"""Reads the last nights, and makes the fleet page of them."""
