from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import ffn_inspect
from ffn_inspect.views.activations import activations_document
from ffn_inspect.views.check import check_document
from ffn_inspect.views.check_rules import rules_document
from ffn_inspect.views.diff import diff_document
from ffn_inspect.views.document import (
    Bar,
    Bullets,
    Document,
    Labelled,
    LayerMap,
    Lines,
    Paragraph,
    Pictures,
    Section,
    SideBySide,
    Sparkline,
    Table,
    strong,
)
from ffn_inspect.views.forms import forms_document
from ffn_inspect.views.render import print_document
from ffn_inspect.views.render.markdown import as_markdown
from ffn_inspect.views.show import show_document
from ffn_inspect.views.verify import verify_document
from fixtures.readers import with_tokenizer

FORMATS = ("text", "markdown", "html")
MARKUP = [*"\\`*_[]()<>|~#-+=!&:.1a ", "1. ", "---", "<b>", "&amp;", "www.a.b"]


@pytest.fixture
def render(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")

    def printed(document, format):
        capsys.readouterr()
        print_document(document, format)
        return capsys.readouterr().out

    return printed


def document_of(*blocks):
    return Document(command="show", subject="model", body=[Section("Title", blocks)])


def everywhere(name):
    """A document with the name in each of twelve places."""
    blocks = [
        Paragraph(name),
        Bullets([name]),
        Labelled([("", name)]),
        Table([[name, Lines([name])]], titles=[name, name]),
        SideBySide([name], [{name: name}], [name]),
    ]
    return Document(command="show", subject="", body=[Section(name, blocks, asides=[name])])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=6).map("".join).filter(str.strip))
def test_a_name_stays_text_in_markdown(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(as_markdown(everywhere(name)))
    pieces = [(piece.type, piece.content) for token in tokens for piece in token.children or ()]
    assert pieces == [("text", name.strip())] * 12


def test_a_name_stays_text_in_html(render):
    name, texts = "<img src=x>&amp;{{7}}", []
    parser = HTMLParser()
    parser.handle_data = texts.append
    parser.feed(render(everywhere(name), "html"))
    assert [text.strip() for text in texts].count(name) == 12


def test_a_name_that_looks_like_a_bar_is_no_bar(render):
    assert 'class="bar' not in render(document_of(Table([["███"]])), "html")
    assert 'class="bar' in render(document_of(Table([[Bar(0.5)]])), "html")


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_only_html_makes_pictures(render, format):
    pictures = Pictures(lambda: pytest.fail("a picture was made"))
    document = Document(command="show", subject="", body=[Section("Words"), Section("Plots", [pictures])])
    assert render(document, format).strip("# \n") == "Words"


@pytest.mark.parametrize(("format", "order"), [("text", "ABC"), ("markdown", "ACB"), ("html", "ACB")])
def test_the_conclusion_is_where_the_reader_looks_first(render, format, order):
    document = Document(
        command="diff", subject="", header=Section("partA"), body=[Section("partB")], conclusion=[Section("partC")]
    )
    out = render(document, format)
    assert "".join(sorted("ABC", key=lambda letter: out.index(f"part{letter}"))) == order


def test_a_bar_gives_way_to_the_words(render):
    (_, roomy), (_, tight) = (
        render(document_of(Table([[words, Bar(1)]])), "text").splitlines() for words in ("a", "a" * 50)
    )
    assert roomy.split() == ["a", "█" * 15]
    assert tight.split() == ["a" * 50, "█" * 6]


def test_a_long_sparkline_keeps_its_peak_and_says_its_step(render):
    table = Table([["0", Sparkline([0] * 101 + [7] + [0] * 48)]], titles=["layer", "load"])
    _, titles, row = render(document_of(table), "text").splitlines()
    assert titles.endswith("load, 3 to a mark")
    assert row.split()[1] == "▁" * 33 + "█" + "▁" * 16


def test_markdown_has_the_words_of_a_map_and_of_strong_spans():
    document = document_of(Paragraph((strong("A "), "b")), LayerMap("layers", "1 MoE", {0: "MoE"}))
    assert as_markdown(document) == "### Title\n\n**A** b\n\nlayers: 1 MoE"


def test_every_document_renders_in_every_format(render, tiny, tmp_path):
    model = with_tokenizer(tiny("mixtral"), tmp_path / "model")
    report = ffn_inspect.count_params(model)
    documents = {
        "2 MoE": show_document([report]),
        "routed width": show_document([report, report]),
        "rules passed": check_document([ffn_inspect.check_model(model)]),
        "FFN101": rules_document(),
        "Same FFNs": diff_document(ffn_inspect.diff_models(model, model)),
        "error at scale": verify_document(ffn_inspect.verify_model(model)),
        "by expert": activations_document(ffn_inspect.measure_activations(model, tokens=20)),
        "11008": forms_document(4096, 256),
    }
    for words, document in documents.items():
        assert [format for format in FORMATS if words not in render(document, format)] == []
