"""The document of `show`."""

from collections.abc import Sequence

from ffn_inspect.params import Params
from ffn_inspect.views.document import Document
from ffn_inspect.views.show.comparison import comparison_document
from ffn_inspect.views.show.model import model_document


def show_document(reports: Sequence[Params]) -> Document:
    return model_document(reports[0]) if len(reports) == 1 else comparison_document(reports)
