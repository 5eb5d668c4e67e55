"""The way in for workflows that a team already has: audit, init and import."""
