import json
import shutil
import subprocess
import sys

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS
from ffn_inspect.views.render.curves import gate_factor
from fixtures.readers import with_tokenizer

HOSTILE = "\"'><img src=x onerror=alert(1)>{{7}}$\\a$"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("no Chromium is on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=BROWSER, args=quiet)


@pytest.fixture
def visit(browser, cli, tmp_path):
    """Load what a command prints, and require that it asks for nothing, runs nothing and logs nothing."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    for kind in ("dialog", "pageerror", "console"):
        page.on(kind, lambda event: events.append(event))

    def load(*arguments):
        outcome = cli(*arguments, "--format", "html")
        assert (outcome.code in (0, 1), outcome.err) == (True, "")
        (file := tmp_path / "page.html").write_text(outcome.out, encoding="utf-8")
        page.goto(file.as_uri())
        assert events == [file.as_uri()]
        return page

    yield load
    page.close()


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """A mixture in a folder with a hostile name, and two with that name in their tensors and config too."""
    root = tmp_path_factory.mktemp("models")
    runnable = with_tokenizer(tiny("deepseek_v3"), root / HOSTILE)
    config = json.loads((runnable / "config.json").read_text()) | {"model_type": HOSTILE}
    found = {"runnable": runnable}
    for name, factor in (("a", 1), ("b", 1.1)):
        tensors = load_file(runnable / "model.safetensors")
        tensors = {f"{HOSTILE}.{key}": value * (factor if "layers.1" in key else 1) for key, value in tensors.items()}
        found[name] = root / name
        found[name].mkdir()
        save_file(tensors, found[name] / "model.safetensors")
        (found[name] / "config.json").write_text(json.dumps(config))
    return found


@pytest.mark.parametrize(
    ("command", "pictures"),
    [
        ("show a", (".diagram", ".plot", ".map", ".breakdown")),
        ("show a runnable", (".diagram", ".plot", ".map", ".breakdown")),
        ("params a --by-layer", (".plot", ".breakdown", ".bar")),
        ("params a b", (".plot", ".breakdown")),
        ("diff a b", (".plot", "li[data-kind=different]", "li[data-kind=identical]")),
        ("activations runnable --tokens 60", (".plot", ".plot image")),
    ],
)
def test_pages_in_a_browser(visit, models, command, pictures):
    page = visit(*(models.get(word, word) for word in command.split()))
    assert HOSTILE in page.inner_text("main")
    assert page.locator("img, script, a, link[rel=stylesheet]").count() == 0
    assert [selector for selector in pictures if not page.locator(selector).first.is_visible()] == []
    inks = set()
    for scheme, width in (("light", 1280), ("dark", 360)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        inks.add(page.locator(".plot text").first.evaluate("text => getComputedStyle(text).fill"))
    assert len(inks) == 2


def test_the_diagram_has_the_real_shapes(visit, tiny):
    page = visit("show", tiny("llama", hidden_size=64, intermediate_size=176))
    labels = page.locator(".diagram text").all_text_contents()
    expected = ["x 64", "gate", "176 × 64", "silu(g)", "up", "176 × 64", "u", "×", "h 176", "down", "64 × 176", "y 64"]
    assert list(filter(None, labels)) == expected


@pytest.mark.parametrize("config", [{"model_type": "llama"}, {"hidden_size": 8, "intermediate_size": 9}, {"a": 1}])
@pytest.mark.parametrize("command", ["show", "params"])
def test_a_config_alone_makes_a_page(cli, tmp_path, command, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    page, in_words = cli(command, tmp_path, "--format", "html"), cli(command, tmp_path)
    assert page.code == in_words.code
    assert page.out.startswith("<!doctype html>") == bool(in_words.out)


def test_show_and_params_need_no_torch_and_text_needs_no_matplotlib(tiny):
    script = """
import sys
from ffn_inspect.cli.app import main
sys.modules["torch"] = None
assert main(["show", sys.argv[1]]) == 0 and not {"matplotlib", "jinja2", "numpy"} & set(sys.modules)
sys.exit(sum(main([command, sys.argv[1], "--format", "html"]) for command in ("show", "params")))
"""
    done = subprocess.run([sys.executable, "-c", script, tiny("gpt_oss")], capture_output=True, check=True)
    assert done.stdout.count(b"</html>") == 2


@pytest.mark.parametrize("activation", FIXED_ACTIVATIONS)
def test_numpy_and_torch_give_the_same_curve(activation):
    g = numpy.linspace(-15, 15, 61)
    expected = FIXED_ACTIVATIONS[activation](torch.from_numpy(g))
    numpy.testing.assert_allclose(gate_factor(Form(True, activation), g), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("form", "curve"),
    [
        (Form(True, "silu", 0.5, "after"), lambda g: functional.silu(g).clamp(max=0.5)),
        (Form(True, "silu", 7.0, "before", up_offset=1.0), lambda g: functional.silu(g.clamp(max=7))),
        (Form(True, "situ", beta=4.0, linear_beta=25.0), lambda g: 4 * (g / 4).tanh() * g.sigmoid()),
    ],
)
def test_the_curve_is_the_gate_factor_alone(form, curve):
    g = numpy.linspace(-15, 15, 61)
    numpy.testing.assert_allclose(gate_factor(form, g), curve(torch.from_numpy(g)), rtol=1e-9)


def test_a_role_has_one_colour_in_both_plots_of_a_diff(visit, models):
    page = visit("diff", models["a"], models["b"])
    legends = [
        {entry.inner_text(): entry.get_attribute("style") for entry in legend.locator("li").all()}
        for legend in page.locator(".plot .legend").all()
    ]
    assert len(legends) == 2
    assert legends[1].items() < legends[0].items()
