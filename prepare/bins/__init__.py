"""From documents to token bins: split, packed, and written whole or as a stream."""
