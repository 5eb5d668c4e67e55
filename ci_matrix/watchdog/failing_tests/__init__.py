"""Keeps one issue for each workflow's failing tests, under `watchdog.tests`:

- `tracker` chooses the workflows that have news, and opens, edits and closes their issues. It is the way in.
- `catching_up` reads the nights that a workflow's issue does not hold yet.
- `stored` is what the issue keeps of them, so that no night is read twice.
- `text` puts that into words.
"""
