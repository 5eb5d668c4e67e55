"""Turns a project into workflow text (start at workflows.py), and what a team already has into a project."""
