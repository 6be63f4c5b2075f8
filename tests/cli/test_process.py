"""The command line as a process: signals, and streams that are closed, full or narrow."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fixtures.checkpoints import write_checkpoint
from fixtures.hub_fixture import hub as hub

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, signals and pseudo-terminals")

PROGRAM = [sys.executable, "-m", "ffn_inspect"]
HANG = 20  # seconds: less than any stall or wait below, and no measure of speed


@pytest.fixture
def model(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 4, "intermediate_size": 8}
    shapes = {"gate": (8, 4), "up": (8, 4), "down": (4, 8)}
    tensors = {f"model.layers.0.mlp.{role}_proj.weight": np.ones(shape, "float32") for role, shape in shapes.items()}
    return write_checkpoint(tmp_path / "模型", config, tensors, shards=3)


def shell(line, *arguments):
    """`"$@"` in the line stands for the command."""
    command = ["sh", "-c", line, "sh", *PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=HANG, check=False)


def signalled(command, number, is_ready, **environment):
    with subprocess.Popen(
        command,
        env=os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "100", "HF_HUB_ETAG_TIMEOUT": "100"} | environment,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # the tests may run as a background job
    ) as child:
        try:
            while child.poll() is None and not is_ready():
                time.sleep(0.01)
            child.send_signal(number)
            errors = child.communicate(timeout=HANG)[1]
        finally:
            child.kill()
    assert b"Traceback" not in errors
    return child.returncode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("fault", "headers"), [("stall", {}), (429, {"Retry-After": "300"})])
def test_a_signal_ends_threads_that_wait_for_the_hub(hub, model, number, fault, headers):
    hub.fail(fault, origin="cdn", headers=headers)

    def is_ready():
        return sum(request.origin == "cdn" for request in hub.requests) == 3

    assert signalled([*PROGRAM, "check", hub.add("org/name", model)], number, is_ready) == 128 + number


STUCK = """
import pathlib, signal, sys, time
from ffn_inspect import files
from ffn_inspect.cli import app

def main(arguments):
    (files.temporary_folder() / "tokenizer.json").touch()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # as deaf as a long call into torch
    pathlib.Path.replace = lambda *_: time.sleep(100)
    files.write_whole(pathlib.Path(arguments[0], "export"), b"vectors")

app.main = main
app.run()
"""


def test_a_signal_removes_temporary_files_though_the_main_thread_is_busy(tmp_path):
    command = [sys.executable, "-c", STUCK, tmp_path]
    code = signalled(command, signal.SIGTERM, lambda: len(list(tmp_path.iterdir())) == 2, TMPDIR=str(tmp_path))
    assert (code, list(tmp_path.iterdir())) == (143, [])


def test_an_error_does_not_wait_for_other_requests(hub, model):
    hub.fail(451, "00001-of", origin="cdn")
    hub.fail("stall", origin="cdn")
    assert shell('HF_HUB_DOWNLOAD_TIMEOUT=100 "$@"', hub.add("org/name", model)).returncode == 2


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
@pytest.mark.parametrize("options", [["--json"], [], ["--help"]])
def test_a_result_that_cannot_be_written_is_exit_2(model, redirection, options):
    result = shell(f'"$@" {redirection}', "show", model, *options)
    assert result.returncode == 2
    assert result.stderr.startswith("error: cannot write the result to stdout: ")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "<&- 2>&-"])
def test_a_lost_stderr_changes_no_result(model, redirection):
    result = shell(f'"$@" {redirection}', model, "--json")
    assert (result.returncode, json.loads(result.stdout)["model_type"]) == (0, "llama")
    assert shell(f'"$@" {redirection}', model / "absent").returncode == 2
    assert shell(f'"$@" {redirection}', "--no-such-option").returncode == 2


def test_a_non_blocking_pipe_gets_the_whole_result():
    import fcntl

    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    os.set_blocking(writing, False)
    program = "from ffn_inspect.cli import app; app.main = lambda _: print('x' * 100_000) or 0; app.run()"
    with subprocess.Popen([sys.executable, "-c", program], stdout=writing) as child, os.fdopen(reading) as pipe:
        os.close(writing)
        assert (pipe.read(), child.wait()) == ("x" * 100_000 + "\n", 0)


def test_a_full_disk_under_the_cache_is_harmless(hub, model):
    result = shell('ulimit -f 0; "$@"', hub.add("org/name", model), "--json")
    assert (result.returncode, json.loads(result.stdout)["model_type"]) == (0, "llama")
    assert not [path for path in Path(os.environ["HF_ASSETS_CACHE"]).rglob("*") if path.is_file()]


def on_terminal(encoding, *arguments):
    screen, terminal = os.openpty()
    environment = os.environ | {"PYTHONIOENCODING": encoding, "NO_COLOR": "1", "TERM": "dumb"}
    with subprocess.Popen([*PROGRAM, *arguments], stdout=terminal, env=environment) as child:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # how Linux tells that the other end is closed
            while True:
                shown += os.read(screen, 65536)
    os.close(screen)
    return child.returncode, shown.decode(encoding)


def test_a_look_alike_does_not_change_a_formula():
    assert "y*tanh(u/y)" in on_terminal("ascii", "forms")[1]


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_narrow_terminal_gets_look_alikes_and_valid_json(model, encoding):
    code, shown = on_terminal(encoding, model)
    assert (code, "SwiGLU" in shown, "\\u2299" in shown) == (0, True, False)
    code, shown = on_terminal(encoding, model, "--json")
    assert (code, str(model) in json.loads(shown).values()) == (0, True)
