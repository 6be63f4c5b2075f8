"""A GPU that cannot do the job is left for the CPU, or named as the fault. It never changes a verdict."""

from itertools import count

import pytest
import torch

from ffn_inspect import InspectError, diff_models, measure_activations, verify_model
from fixtures.quantized import quantize_checkpoint
from fixtures.readers import with_tokenizer

pytestmark = pytest.mark.cuda

ADVICE = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
)
FULL = "CUDA out of memory. Tried to allocate 2.00 GiB"
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device"
FAULTS = {
    FULL: torch.OutOfMemoryError(f"{FULL}. GPU 0 has a total capacity of 7.79 GiB of which 1.20 GiB is free."),
    NO_KERNELS: torch.AcceleratorError(NO_KERNELS + ADVICE),
    "unspecified launch failure": torch.AcceleratorError("CUDA error: unspecified launch failure" + ADVICE),
    "CUBLAS_STATUS": RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "CUDNN_STATUS": RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"),
    "not implemented": NotImplementedError("\"addmm_cuda\" not implemented for 'Long'"),
}


def fail_once(gpu, when, fault=FAULTS[FULL]):
    """Only once, so that a fault which some `except` swallows is not made up for by the next."""
    numbers = count()

    def before_operation(operation):
        if next(numbers) == when:
            raise type(fault)(*fault.args)

    gpu.before_operation = before_operation


def moments(gpu, job, how_many):
    """Numbers of operations, from the job's first to its last."""
    job()
    return torch.linspace(0, gpu.operations - 1, how_many).long().tolist()


@pytest.fixture
def reader(tiny, tmp_path):
    return with_tokenizer(tiny("mixtral"), tmp_path / "model")


@pytest.fixture
def text(tmp_path):
    file = tmp_path / "text.txt"
    file.write_bytes(b"Twelve geese crossed the weir.")
    return file


@pytest.mark.parametrize("gist", FAULTS)
def test_each_kind_of_fault_ends_on_the_cpu_with_a_note(gpu, tiny, gist):
    fail_once(gpu, 20, FAULTS[gist])
    verification = verify_model(tiny("llama"))
    assert (verification.status, verification.device) == ("verified", "cpu")
    assert "this ran on the CPU" in verification.notes[0]
    assert gist in verification.notes[0]
    assert "\n" not in verification.notes[0]


@pytest.mark.parametrize("model_type", ["bert", "mixtral"])
def test_no_moment_of_verify_hides_a_fault(gpu, tiny, model_type):
    folder = tiny(model_type)
    for moment in moments(gpu, lambda: verify_model(folder, all_experts=True), 10):
        fail_once(gpu, moment)
        with pytest.raises(InspectError) as raised:
            verify_model(folder, all_experts=True, device="cuda")
        assert raised.value.message == f"the GPU cannot do this job: {FULL}", moment


@pytest.mark.parametrize(
    ("model_type", "name"), [("bert", "gelu"), ("mixtral", "silu"), ("mixtral", "stack"), ("mixtral", "cat")]
)
def test_a_fault_within_transformers_is_not_unconfirmed(gpu, tiny, model_type, name):
    """Only the reference calls the fused activations, and its loader joins the experts' matrices."""

    def before_operation(operation):
        if operation.overloadpacket is getattr(torch.ops.aten, name):
            raise torch.OutOfMemoryError(FULL)

    gpu.before_operation = before_operation
    verification = verify_model(tiny(model_type))
    assert (verification.status, verification.device) == ("verified", "cpu")
    assert verification.notes[0].endswith(f"the job: {FULL}")


def test_a_fault_in_the_last_layer_gives_all_the_verdicts_of_the_cpu(gpu, tiny):
    folder = tiny("mixtral")
    fail_once(gpu, moments(gpu, lambda: verify_model(folder, all_layers=True), 2)[-1])
    assert verify_model(folder, all_layers=True).blocks == verify_model(folder, all_layers=True, device="cpu").blocks


def test_a_driver_that_does_not_start(gpu, tiny, monkeypatch):
    def current_device():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    assert "driver on your system is too old" in verify_model(tiny("llama")).notes[0]


def test_the_command_falls_back_unless_cuda_was_asked_for(gpu, tiny, cli):
    fail_once(gpu, 0, FAULTS[NO_KERNELS])
    by_default = cli("verify", tiny("llama"))
    assert by_default.code == 0
    assert "this ran on the CPU" in by_default.out
    fail_once(gpu, 0, FAULTS[NO_KERNELS])
    asked = cli("verify", tiny("llama"), "--device", "cuda")
    assert (asked.code, asked.out) == (2, "")
    assert f"the GPU cannot do this job: {NO_KERNELS}" in " ".join(asked.err.split())
    assert "--device cpu" in asked.err


def test_another_error_is_not_laid_on_the_gpu(gpu, tiny):
    fail_once(gpu, 0, RuntimeError("shape '[3]' is invalid for input of size 4"))
    with pytest.raises(RuntimeError, match="shape"):
        verify_model(tiny("llama"))


def test_activations_start_over_with_all_of_the_text(gpu, reader, text):
    expected = measure_activations(reader, text=text, context=16, device="cpu")
    for moment in moments(gpu, lambda: measure_activations(reader, text=text, context=16), 3):
        fail_once(gpu, moment)
        found = measure_activations(reader, text=text, context=16)
        assert (found.device, found.tokens, found.ffns) == ("cpu", expected.tokens, expected.ffns)
        assert FULL in found.notes[0]


def test_a_model_that_only_main_memory_holds(gpu, reader, text):
    gpu.free_memory = 1000
    assert measure_activations(reader, text=text).device == "cpu"
    with pytest.raises(InspectError, match="the GPU cannot do this job: the model needs"):
        measure_activations(reader, text=text, device="cuda")


def test_diff_on_text_names_the_gpu_at_any_moment(gpu, reader, text, tmp_path):
    quantize_checkpoint(reader, tmp_path / "quantized", "int8_ct")

    def job():
        return diff_models(reader, tmp_path / "quantized", text=text, device="cuda")

    for moment in moments(gpu, job, 4):
        fail_once(gpu, moment)
        with pytest.raises(InspectError, match="the GPU cannot do this job"):
            job()
