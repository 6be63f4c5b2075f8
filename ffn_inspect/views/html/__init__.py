"""Self-contained HTML pages: the words and tables of the terminal views, with pictures added."""
