"""From what a step's test runners reported to the tests in the run record, in this order:

- `search` finds the XML files that the step wrote.
- `junit` reads those that are JUnit reports.
- `sources` finds a Python test's file, which tells its id, its parameters and its imports.
- `safe_ids` hides whatever in an id may be a secret.
- `collect` joins those reports with the pytest plug-in's, saves the result, and sums it up. It is the way in.
"""
