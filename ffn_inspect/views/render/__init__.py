"""A document as text, Markdown or HTML. Each renderer's libraries are imported only if it is asked for."""

from ffn_inspect.views.document import Document


def print_document(document: Document, format: str = "text") -> None:
    if format == "html":
        from ffn_inspect.views.render.html import as_html

        print(as_html(document))
    elif format == "markdown":
        from ffn_inspect.views.render.markdown import as_markdown

        print(as_markdown(document))
    else:
        from ffn_inspect.views.render.text import print_text

        print_text(document)
