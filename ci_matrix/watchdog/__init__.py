"""One sweep over a repository's nightlies: read, judge, mark."""
