"""From documents to token bins: split, packed, and written whole or as a stream.

First, preview.py plans each source, sampling.py trains a tokenizer, and lengths.py measures the chats. Then a document
passes through:

    pieces.py   cuts it into pieces of bounded size
    split.py    sends each to training or validation
    encode.py   tokenizes them
    pack.py     packs chats into rows
    write.py    writes whole bins; shards.py writes a stream's shards, which stream.py feeds to a run

meta.py describes a dataset's folder, install.py moves a finished one into place, and summary.py reports on it.
checked.py notices a damaged bin, and foreign.py opens other trainers' bins.
"""
