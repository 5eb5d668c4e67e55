"""The watchdog: it reads a repository's nightlies, groups what went wrong by cause, and acts on it."""
