"""Judges what jobs require against the runners: routing, audit, checks of runners, upgrades and registries."""
