"""One module a tool. Each has `PACKAGES`, whose versions are recorded, and `write(source, folder, ffn, **settings)`.

`write` has the tool quantize the model in `source` and save it in `folder`. It returns what the tool's library
computes from the result, for the FFN at the path `ffn`.
"""
