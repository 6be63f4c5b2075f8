import os
import resource
from contextlib import suppress
from pathlib import Path
from threading import Thread

import pytest

from ffn_inspect import InspectError
from fixtures.small_models import decoder, fp8, llama, moe
from fixtures.written import UNREAD, Written, names

FIRST_VERSION = Path(__file__).with_name("expectations_v1.toml")
BARE = FIRST_VERSION.read_text().partition("\n")[2]  # without its comment


def test_expect_form(only, clean):
    clean(llama(), expect_form="swiglu")
    finding = only(llama(hidden_act="gelu"), "FFN601", "error", "geglu:gelu, not swiglu", expect_form="swiglu")
    assert finding.keys == ("hidden_act",)
    only(llama(), "FFN601", "error", "no FFN is plain", expect_form=["swiglu", "plain"])
    only(llama(), "FFN601", "error", expect_form="plain", select="FFN1")


def test_an_unknown_form_is_no_pass(check):
    assert check(decoder("novel"), expect_form="swiglu").status == "unchecked"


def test_other_towers_are_not_held_to_the_form(tiny, clean):
    assert "FFN601" not in clean(tiny("llava"), expect_form="swiglu").passed
    assert "FFN601" in clean(tiny("llava"), expect_form=["swiglu", "plain"]).passed


def test_the_first_format_version_still_opens(clean):
    assert "FFN602" in clean(moe(), expect=FIRST_VERSION).passed
    clean(fp8(moe()), expect=FIRST_VERSION)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (moe(hidden_act="relu"), "form: expected swiglu, found reglu"),
        (moe(width=24), "intermediate_size: expected 16, found 24"),
        (moe(num_experts_per_tok=3), "experts_per_token: expected 2, found 3"),
        (moe(layers=3), "model.layers.2.mlp.experts: expected no FFN"),
        (moe().drop("embed"), "params.total: expected 39,296, found 37,696"),
    ],
)
def test_drift_is_shown(tmp_path, clean, only, model, words):
    clean(moe(), write_expect=tmp_path / "pins.toml")
    clean(moe(), expect=tmp_path / "pins.toml")
    only(model, "FFN602", "error", words, expect=tmp_path / "pins.toml")


def test_only_an_expectation_file_is_replaced(tmp_path, check):
    folder = llama().save(tmp_path / "model")
    (folder / "pyproject.toml").write_text("[project]")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    for name in ("config.json", "model.safetensors", "adapter_config.json", "pyproject.toml", "no/folder.toml"):
        with pytest.raises(InspectError):
            check(folder, write_expect=folder / name)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_failed_write_keeps_the_old_file(tmp_path, check):
    folder, pins = llama().save(tmp_path / "model"), tmp_path / "pins.toml"
    pins.write_text(BARE)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, hard))
    try:
        with pytest.raises(InspectError, match="too large"):
            check(folder, write_expect=pins)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert pins.read_text() == BARE
    assert sorted(tmp_path.iterdir()) == [folder, pins]


def test_a_broken_model_is_not_pinned(tmp_path, cli):
    outcome = cli("check", llama(intermediate_size=8).save(tmp_path), "--write-expect", tmp_path / "pins.toml")
    assert (outcome.code, "did not write" in outcome.err, (tmp_path / "pins.toml").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("= 1\n", "= 2\n", "format version 2"), ("form =", "from =", "from"), ("[params]", "[", "not a valid")],
)
def test_a_bad_file_is_a_clear_error(tmp_path, check, old, new, words):
    (tmp_path / "pins.toml").write_text(FIRST_VERSION.read_text().replace(old, new))
    with pytest.raises(InspectError, match=words):
        check(moe(), expect=tmp_path / "pins.toml")


def test_a_file_saved_on_windows_reads_the_same(tmp_path, clean):
    (tmp_path / "pins.toml").write_text(FIRST_VERSION.read_text(), encoding="utf-8-sig", newline="\r\n")
    clean(moe(), expect=tmp_path / "pins.toml")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pyproject.toml", "# ffn_inspect_expectations\n[project]"),
        ("pyproject.toml", BARE),
        ("pins.toml", "# see ffn_inspect_expectations\nmine = 1"),
        ("pins.toml", "[tool]\nffn_inspect_expectations = 1"),
        ("pins.toml", BARE + "[mine]\nkey = 1"),
        ("pins.toml", BARE + "owner = 'me'"),
        ("pins.toml", BARE.replace("39296", "39296  # agreed")),
        ("pins.toml", "# why we pin\n" + BARE),
        ("pins.toml", BARE.replace("= 1\n", "= 2\n")),
    ],
    ids=range(9),
)
def test_nothing_of_the_users_is_lost(tmp_path, check, name, content):
    (tmp_path / name).write_text(content)
    (tmp_path / "link.toml").symlink_to(name)
    for path in (name, "link.toml"):
        with pytest.raises(InspectError):
            check(llama(), write_expect=tmp_path / path)
        assert (tmp_path / path).read_text() == content


def test_pinning_again_keeps_the_permissions(tmp_path, clean):
    pins = tmp_path / "pins.toml"
    clean(llama(), write_expect=pins)
    pins.chmod(0o640)
    mode = pins.stat().st_mode
    clean(llama(), write_expect=pins)
    assert pins.stat().st_mode == mode


def test_pinning_again_writes_through_a_link(tmp_path, clean):
    pins, link = tmp_path / "pins.toml", tmp_path / "link.toml"
    clean(moe(), write_expect=pins)
    pins.write_text(pins.read_text().replace("qwen3_moe", "a#b"))
    link.symlink_to(pins)
    clean(llama(), write_expect=link)
    assert link.is_symlink()
    assert 'model_type = "llama"' in pins.read_text()


def test_a_file_that_appears_during_the_check_is_kept(tmp_path, check):
    pins = tmp_path / "pins.toml"
    with pytest.raises(InspectError):
        check(llama(), weights=True, write_expect=pins, progress=lambda *_: pins.write_text("mine = 1"))
    assert pins.read_text() == "mine = 1"


def test_devices_and_idle_pipes_are_refused(tmp_path, check):
    os.mkfifo(tmp_path / "pipe.toml")
    (tmp_path / "zero.toml").symlink_to("/dev/zero")
    for name in ("pipe.toml", "zero.toml"):
        for option in ("expect", "write_expect"):
            with pytest.raises(InspectError):
                check(moe(), **{option: tmp_path / name})
    with pytest.raises(InspectError, match="nothing was written"):
        check(moe(), expect=tmp_path / "pipe.toml")


@pytest.mark.parametrize(("is_endless", "code"), [(False, 0), (True, 2)])
def test_a_pipe_is_read_once_and_up_to_a_limit(tmp_path, cli, is_endless, code):
    def feed():
        with suppress(BrokenPipeError), os.fdopen(writer, "wb", buffering=0) as stream:
            stream.write(BARE.encode())
            while is_endless:
                stream.write(b"\n" * 2**16)

    folder, (reader, writer) = moe().save(tmp_path), os.pipe()
    Thread(target=feed, daemon=True).start()
    outcome = cli("check", folder, folder, "--expect", f"/dev/fd/{reader}")
    os.close(reader)
    assert (outcome.code, "larger than" in outcome.err) == (code, is_endless)


def test_an_oversized_pyproject_is_refused(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(moe().save(tmp_path))
    Path("pyproject.toml").touch()
    os.truncate("pyproject.toml", 10**10)
    outcome = cli("check", ".")
    assert (outcome.code, "larger than" in outcome.err) == (2, True)


@pytest.mark.parametrize("name", [name for name in names() if name not in UNREAD])
def test_one_file_serves_what_real_quantizers_make_of_a_model(tmp_path, check, name):
    written = Written(name)
    check(written.source.folder, write_expect=tmp_path / "pins.toml")
    result = check(written.folder, expect=tmp_path / "pins.toml", select="drift")
    assert (result.findings, result.passed) == ((), ("FFN602",))


def test_renamed_experts_are_still_held_to_the_file(tmp_path, check):
    written, pins = Written("mlx-granitemoe-4bit"), tmp_path / "pins.toml"
    check(written.source.folder, write_expect=pins)
    pins.write_text(pins.read_text().replace("swiglu", "reglu"))
    (finding,) = check(written.folder, expect=pins, select="drift").findings
    assert (finding.expected, finding.found) == ("reglu", "swiglu")
