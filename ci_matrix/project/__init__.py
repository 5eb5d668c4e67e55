"""Users' files to a typed model, with located errors."""
