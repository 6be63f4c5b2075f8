"""A seal within a seal is skipped for speed, which must never let a repository's code run."""

from contextlib import ExitStack

import pytest
from transformers import dynamic_module_utils

from ffn_inspect import InspectError
from ffn_inspect.compute.model_code.classes import sealed


@pytest.mark.parametrize("outer", [(), (False,), (True,), (False, False), (True, False), (False, True)])
def test_code_is_refused_in_a_seal_without_trust_whatever_lies_around_it(outer, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Own: ...\n")
    with ExitStack() as seals:
        for is_trusted in outer:
            seals.enter_context(sealed("outer", trust_remote_code=is_trusted))
        with sealed("an earlier one"):  # leaving it must not open the gate
            pass
        with pytest.raises(InspectError, match="own code"), sealed("inner"):
            dynamic_module_utils.get_class_from_dynamic_module("own.Own", tmp_path)
    assert not (tmp_path / "ran").exists()
