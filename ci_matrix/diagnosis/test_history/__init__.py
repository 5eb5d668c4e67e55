"""From a cell's nights to what is worth saying of each of its tests, in this order:

- `reading` fetches a job's tests from GitHub, out of its record or else its log.
- `states` tells a test's state from its outcomes: new, failing, flaky, fixed or skipped.
- `matrix` tells whether a failure follows a release, a driver or a machine.
- `suspects` lists what changed between a test's last pass and its first failure.
- `comparing` puts those together. Its `compare_tests` is the way in.
"""
