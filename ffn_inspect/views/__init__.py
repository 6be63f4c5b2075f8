"""Results as people and programs read them. A view decides nothing.

Each command makes one `Document` of its result, and `render` turns that into text, Markdown or HTML.
`data` writes results for programs.
"""
