"""From the bytes of a file to its records, and from those to documents."""
