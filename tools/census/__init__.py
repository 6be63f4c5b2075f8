"""Measure the installed transformers, to write the catalog and to score detection: `python -m tools.census`."""
