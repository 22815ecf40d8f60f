"""Turns the bytes of a file into documents, and accounts for all of its text.

Start at documents.py, which goes through a source's files. contents.py opens one, and text.py, json_files.py,
csv_files.py or arrow_files.py gives its text or its rows. record_files.py takes each row through three steps:

1. records.py finds its records (tables.py rearranges some first), and fields.py says which of their fields is what.
2. parts.py reads a record as a text or a chat, with questions.py, choices.py, turns.py, part_types.py and branches.py.
3. ledger.py counts the text that none of those took, and audit.py stops if that is too much. advice.py then shows the
   file's shape (shape.py), and the values of --fields that read it (proposals.py).

All of these share formats.py (rows, their limits and their errors), values.py (paths into JSON values) and notes.py
(what the user is told). A row is what a format yields, such as a line of JSON Lines. It holds one record or several,
and each record becomes at most one document.
"""
