"""Turns what a team already has into a project's files, for `init` and `import`."""
