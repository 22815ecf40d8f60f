"""Turns the bytes of a file into records, and those into documents. Start reading at documents.py."""
