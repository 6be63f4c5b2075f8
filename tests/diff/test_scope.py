import numpy as np
import pytest

from fixtures.small_models import llama, moe, normal, nvfp4

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize("format", ["text", "json", "html"])
def test_the_verdict_says_what_was_not_compared(tmp_path, cli, format):
    a = moe().add({QUERY: normal(32, 32)}).save(tmp_path / "a")
    b = moe().add({QUERY: np.full((32, 32), np.nan, np.float32)}).save(tmp_path / "b")
    out = cli("diff", a, b, "--format", format).out
    assert "the FFNs are the same; 4 other tensors were not compared" in out
    assert "all values" not in out


def test_each_side_has_its_count(tmp_path, diff):
    report = diff(
        llama().save(tmp_path / "a"), nvfp4(llama()).add({QUERY: normal(32, 32)}).save(tmp_path / "b"), "--headers-only"
    )
    assert report["other_tensors"] == {"a": 3, "b": 4}
    assert "the same structure; 3 other tensors of A and 4 of B were not compared" in report.text


def test_a_revision_is_for_the_sides_on_the_hub(hub, tmp_path, cli):
    local = llama().save(tmp_path / "local")
    hub.add("org/name", local, revisions=["v1"])
    hub.add("org/name", llama(hidden_act="relu").save(tmp_path / "later"))
    for sides in (("org/name", local), (local, "org/name")):
        assert cli("diff", *sides, "--revision", "v1").code == 0
        assert cli("diff", *sides).code == 1
    for line in ((local, local, "--revision", "v1"), ("org/name", local, "--revision-b", "v1")):
        outcome = cli("diff", *line)
        assert (outcome.code, "is a local path" in outcome.err) == (2, True)
