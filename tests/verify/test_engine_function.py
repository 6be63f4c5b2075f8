"""An engine that is a Python function, well or badly behaved."""

import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import ml_dtypes
import pytest
import torch
from safetensors.torch import load_file

from ffn_inspect import InspectError, verify_model
from fixtures.engine import Engine, clamped_before, swiglu
from fixtures.written import Written

LLAMA = Written("source-llama").folder
MLP = "model.layers.0.mlp"
PORT = f"""
import os
from safetensors.torch import load_file
from fixtures.engine import Engine

right = Engine(load_file({str(LLAMA / "model.safetensors")!r}))

def chatty(name, x):
    import late_import
    print("from Python")
    os.system("echo from a child")
    return right(name, x)
"""


@pytest.fixture(scope="module")
def right():
    return Engine(load_file(LLAMA / "model.safetensors"))


@pytest.fixture
def port(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_port.py").write_text(PORT)
    (tmp_path / "late_import.py").touch()
    yield tmp_path
    for name in ("my_port", "late_import"):
        sys.modules.pop(name, None)


def as_mlx(y):
    mx = pytest.importorskip("mlx.core")
    return mx.array(y.numpy()).astype(mx.bfloat16)


@pytest.mark.parametrize(
    ("convert", "precision"),
    [
        (lambda y: y, "float32"),
        (lambda y: y[None].double().requires_grad_(), "float32"),
        (lambda y: y.bfloat16(), "bfloat16"),
        (lambda y: y.numpy().astype("float16", order="F"), "float16"),
        (lambda y: y.numpy().astype(ml_dtypes.bfloat16), "bfloat16"),
        (as_mlx, "bfloat16"),
    ],
)
def test_any_array_may_be_returned(right, convert, precision):
    def engine(name, x):
        assert (name, x.dtype, x.device.type, x.ndim) == (MLP, torch.float32, "cpu", 2)
        return convert(right(name, x))

    (verdict,) = verify_model(LLAMA, against=engine).engine
    assert (verdict.status, verdict.against) == ("verified", precision)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_an_engine_keeps_its_default_dtype_and_device_to_itself(tiny, is_lazy):
    folder, seen = tiny("mixtral"), []
    right = Engine(load_file(folder / "model.safetensors"), names=("w1", "w3", "w2"))

    def set_up():
        torch.set_default_dtype(torch.bfloat16)
        torch.set_default_device("meta")

    def engine(name, x):
        if is_lazy and not seen:
            set_up()
        seen.append(torch.ones(1))
        return right(name, x)

    try:
        if not is_lazy:
            set_up()
        assert verify_model(folder, against=engine, all_layers=True)
        assert torch.ones(1).is_meta != is_lazy
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
    assert [(ones.dtype, ones.is_meta) for ones in seen] == [(torch.bfloat16, True)] * 2


def test_without_a_reference_an_engine_is_blamed_only_against_a_known_formula(altered, right):
    folder = altered(LLAMA, model_type="novel", architectures=["Novel"])
    agreeing = verify_model(folder, against=right)
    assert (agreeing.status, agreeing.engine[0].status) == ("unconfirmed", "verified")
    assert "the engine agrees with the formula, but no reference confirms" in agreeing.summary
    clamping = Engine(right.weights, combine=clamped_before)
    differing = verify_model(folder, against=clamping)
    assert differing.status == "unconfirmed"
    assert "it differs (clamp added at 10) from a formula that is only inferred" in differing.summary
    assert verify_model(folder, against=clamping, claim="swiglu").status == "mismatch"
    assert verify_model(folder, against=lambda name, x: x * torch.nan).status == "mismatch"


def test_the_options_choose_the_layers(tiny):
    folder = tiny("llama")
    engine = Engine(load_file(folder / "model.safetensors"))
    for options, layers in (({}, [0]), ({"layers": [1]}, [1]), ({"all_layers": True}, [0, 1])):
        verification = verify_model(folder, against=engine, **options)
        assert (verification.status, [verdict.layer for verdict in verification.engine]) == ("verified", layers)


def test_a_block_may_be_declined_but_not_all(tiny):
    folder = tiny("llama")
    engine = Engine(load_file(folder / "model.safetensors"))
    some = verify_model(folder, all_layers=True, against=lambda n, x: engine(n, x) if n == MLP else NotImplemented)
    assert some.status == "verified"
    assert "model.layers.1.mlp, for which the engine returned NotImplemented" in some.not_covered
    with pytest.raises(InspectError, match="NotImplemented for every block"):
        verify_model(folder, against=lambda name, x: NotImplemented)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_experts_finds_the_one_that_is_wrong(tiny, altered, dtype):
    def make_rare(tensors):
        tensors[f"{MLP}.gate.weight"][7] /= 100

    folder = altered(tiny("olmoe", num_experts=64, hidden_size=128, norm_topk_prob=False), make_rare)
    weights = load_file(folder / "model.safetensors")
    engine = Engine(weights, dtype, top_k=4, renormalize=False)
    (sound,) = verify_model(folder, against=engine, all_experts=True).engine
    assert (sound.status, len(sound.experts)) == ("verified", 64)
    weights[f"{MLP}.experts.7.up_proj.weight"] = weights[f"{MLP}.experts.8.up_proj.weight"]
    (few,) = verify_model(folder, against=engine).engine
    assert few.status == "verified" and 7 not in few.experts
    (verdict,) = verify_model(folder, against=engine, all_experts=True).engine
    assert (verdict.status, verdict.mistake) == ("mismatch", None)
    assert verdict.reason == "no known mistake fits; the wrong tokens are those of expert 7"


def test_hash_routing_needs_token_ids(tiny):
    folder = tiny("deepseek_v4", moe_intermediate_size=64)
    settings = {"combine": clamped_before, "names": ("w1", "w3", "w2"), "score": "sqrt", "top_k": 4, "scale": 1.5}
    engine = Engine(load_file(folder / "model.safetensors"), **settings)
    assert verify_model(folder, against=engine, all_experts=True).status == "verified"
    without = verify_model(folder, against=lambda name, x: engine(name, x))
    assert [verdict.status for verdict in without.engine] == ["unconfirmed", "verified"]
    assert "engine(name, x, token_ids=None)" in without.summary
    ignoring = verify_model(folder, against=lambda name, x, token_ids=None: engine(name, x))
    assert ignoring.engine[0].mistake == "wrong experts: hash table ignored"


@pytest.mark.parametrize("error", [KeyError("gate"), SystemExit(0), torch.OutOfMemoryError("full")])
def test_its_own_exception_stays_reachable(error):
    def engine(name, x):
        raise error

    with pytest.raises(InspectError, match=f"on {MLP}, your engine raised {type(error).__name__}") as raised:
        verify_model(LLAMA, against=engine)
    assert raised.value.__cause__ is error
    assert raised.value.hint == f"see {__file__}:{engine.__code__.co_firstlineno + 1}"


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (lambda name, x: None, "your engine returned None"),
        (lambda name, x: (x, x), "your engine returned a tuple"),
        (lambda name, x: x.long(), "does not hold floating-point numbers"),
        (lambda name, x: x[:3], r"is \[3, \d+\], where \[25, \d+\] was expected"),
        (lambda name, x: x.T, r"is \[\d+, 25\], where"),
        (lambda name, x: x.sum(), r"is \[\], where"),
        (lambda x: x, "raised TypeError"),
        (7, "against is a function"),
    ],
)
def test_a_bad_return_gets_one_clear_error(engine, message):
    with pytest.raises(InspectError, match=message):
        verify_model(LLAMA, against=engine)


def test_one_nan_is_a_mismatch(right):
    def engine(name, x):
        y = right(name, x)
        y[-1, -1] = torch.nan
        return y

    assert verify_model(LLAMA, against=engine).summary == f"mismatch: {MLP}: the output is not finite"


def test_the_input_may_be_overwritten(right):
    (verdict,) = verify_model(LLAMA, against=lambda name, x: x.copy_(right(name, x))).engine
    assert verdict.status == "verified"
    assert "changed x in place" in verdict.notes[0]


def test_a_failed_assert_shows_the_cause(right):
    assert verify_model(LLAMA, against=right)
    with pytest.raises(AssertionError, match=f"mismatch: {MLP}: gate and up swapped"):
        assert verify_model(LLAMA, against=Engine(right.weights, combine=lambda g, u: swiglu(u, g)))


@pytest.mark.parametrize("name", ["my_port:right", "my_port:right.__call__", "./my_port.py:right"])
def test_a_function_is_found_from_the_working_directory(cli, port, name):
    path = list(sys.path)
    assert cli("verify", LLAMA, "--against", name, "--layer", 0, "--precision", "float32").code == 0
    assert sys.path == path


def test_what_it_prints_stays_out_of_the_result(port):
    (port / "my_port.py").write_text(f"{PORT}\nimport ctypes\nprint('at import')\nctypes.CDLL(None).puts(b'from C')")
    command = [sys.executable, "-P", "-m", "ffn_inspect", "verify", LLAMA, "--against", "my_port:chatty", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("{") and done.stdout.count("\n") == 1
    assert set(done.stderr.splitlines()) == {"at import", "from Python", "from a child", "from C"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:engine", "importing absent raised ModuleNotFoundError"),
        ("absent.py:engine", "there is no file absent.py"),
        ("my_port:absent", "there is no absent in "),
        ("my_port:os", "my_port:os is not a function"),
        (r"C:\runs\answers.bin", r"there is no file C:\runs\answers.bin"),
        ("C:answers.safetensors", "there is no file C:answers.safetensors"),
    ],
)
def test_a_bad_name_gets_one_clear_error(cli, port, name, message):
    outcome = cli("verify", LLAMA, "--against", name)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_file_with_a_colon_in_its_name_is_a_file(cli, port, right):
    cli("verify", LLAMA, "--export", "vectors.safetensors")
    right.answer("vectors.safetensors", "my_port:absent")
    assert cli("verify", LLAMA, "--against", "my_port:absent").code == 0
    assert "my_port" not in sys.modules


@pytest.mark.parametrize("model_type", ["inkling_text", "qwen2_moe", "gpt_oss"])
def test_the_modules_of_transformers_pass_as_an_engine(tiny, model_type):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny(model_type))

    def engine(name, x):
        y = model.get_submodule(name)(x[None])
        return y[0] if isinstance(y, tuple) else y

    assert verify_model(tiny(model_type), against=engine, all_experts=True)


def test_the_pytest_example_in_the_guide(monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "porting.md").read_text()
    test, wrong = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[:2]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file: LLAMA / file)

    def run(source):
        module, names = ModuleType("port"), {}
        exec(source, vars(module))
        monkeypatch.setitem(sys.modules, "port", module)
        exec(test.replace("HuggingFaceTB/SmolLM2-135M-Instruct", LLAMA.as_posix()), names)
        names["test_ffn"]()

    run(wrong.replace("silu(u) * g", "silu(g) * u"))
    with pytest.raises(AssertionError):
        run(wrong)


@pytest.mark.cuda
@pytest.mark.parametrize("flaw", [lambda y: y, lambda y: 0.4 * y, lambda y: y.flip(-1)])
def test_a_gpu_gives_the_verdict_of_the_cpu(tiny, flaw):
    folder = tiny("deepseek_v3", n_group=1, topk_group=1)
    engine = Engine(load_file(folder / "model.safetensors"), score="sigmoid", top_k=4, scale=2.5)
    options = {"layers": [1], "all_experts": True, "against": lambda name, x: flaw(engine(name, x))}
    on_cuda, on_cpu = (verify_model(folder, device=device, **options) for device in ("cuda", "cpu"))
    assert on_cuda.summary == on_cpu.summary
