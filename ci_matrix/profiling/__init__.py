"""Lists and serves a downloaded profile, and exports run records to trackers."""
