"""From the text of a job's log to the cause of its ending, in this order:

- `saved` opens a log file, or GitHub's zip of logs.
- `windows` cuts the bytes into overlapping windows, so that a log of any size fits in memory.
- `messages` finds the known messages in a window, and says what each means.
- `error_lines` reads the line of each: is it an error, of which rank, and how grave?
- `reader` follows the job's steps and test runs, and keeps the errors that the job did not get over.
- `steps` tells which failed step ended the job, and `script_endings` how a log that is not GitHub's ended.
- `first_cause` chooses the cause among them. Its `judge_log` is the way in.
"""
