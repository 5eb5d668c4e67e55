"""What is known of each vendor: one module and one dated rules file. Standard library of Python 3.8 only."""
