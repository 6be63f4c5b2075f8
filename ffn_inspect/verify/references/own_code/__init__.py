"""A repository's own code as the reference.

Only its constructors know with which arguments an FFN is built, so they all run. Most were written for other packages
than the installed ones, and fail somewhere. A statement that fails is therefore left out, and what it would have made
is a stand-in, which no computation can use.
"""
