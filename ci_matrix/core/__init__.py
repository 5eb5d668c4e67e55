"""What every layer shares: errors, findings, versions. Standard library of Python 3.8 only."""
