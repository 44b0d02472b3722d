"""Users' data files to typed rows with their lines. A value is converted exactly or refused."""
