"""Own code that reads further files of its repository, or brings a CUDA kernel."""

import json

import pytest

from ffn_inspect import verify_model
from fixtures.hub_fixture import hub  # noqa: F401
from fixtures.own_repository import code_with, verified

KERNEL = 'kernel = torch.cuda.jiterator._create_jit_fn("template <typename T> T act(T x) {{ {} }}")'
TOKENIZER = """
class WordTokenizer:
    def __init__(self, file):
        self.numbers = {}
        with open(file) as lines:
            for line in lines:
                self.numbers[int(line)] = line
"""


def test_a_json_file_that_the_code_opens_is_fetched(repository, hub):  # noqa: F811
    top = "import json, os\nKEYS = json.load(open(os.path.join(os.path.dirname(__file__), 'a', 'b', 'keys.json')))"
    code = code_with(top=top, mlp="self.act = getattr(F, KEYS['act'])")
    folder = repository({"modeling.py": code})
    (folder / "a/b").mkdir(parents=True)
    for name in ("keys", "other"):
        (folder / f"a/b/{name}.json").write_text(json.dumps({"act": "mish"}))
    assert verified(hub.add("org/stranger", folder), claim="gated:mish") == ("verified", "")
    assert not [request for request in hub.requests if "other.json" in request.path]


def test_a_tokenizer_without_its_files_is_left_out(repository):
    code = code_with(top=TOKENIZER, mlp="self.words = WordTokenizer('absent.txt')")
    assert verified(repository(code), claim="swiglu") == ("verified", "")


@pytest.mark.parametrize(("claim", "status"), [("swiglu", "verified"), ("reglu", "mismatch")])
def test_a_jiterator_kernel_is_translated_for_the_cpu(repository, claim, status):
    folder = repository(code_with(top=KERNEL.format("return x / (1.0f + ::exp(-x));"), mlp="self.act = kernel"))
    verification = verify_model(folder, claim=claim, device="cpu", trust_remote_code=True)
    assert verification.status == status
    assert [note for note in verification.notes if "kernel act was translated" in note]


def test_any_other_jiterator_kernel_needs_a_gpu(repository):
    folder = repository(code_with(top=KERNEL.format("return x > 0 ? x : 0;"), mlp="self.act = kernel"))
    status, reason = verified(folder, claim="reglu", device="cpu")
    assert (status, "needs --device cuda" in reason) == ("unconfirmed", True)
