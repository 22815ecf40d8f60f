"""Hugging Face models: fetching, importing and exporting them."""
