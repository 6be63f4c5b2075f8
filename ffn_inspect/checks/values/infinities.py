"""The tensors that may rightly hold infinities. A file does not mark its buffers, so their names have to tell."""

import re

from ffn_inspect.checkpoint import Stored

# Gemma 4's `input_min` and the `max_val` of torch's observers are infinite while unset. `mask_token` is learned.
_MASK_OR_BOUND = re.compile(r"(^|_)(masks?|mask_value|masked_bias|(min|max|clip|clamp)(_vals?|_value)?|ub|bounds?)$")
# A softmax or an exponential turns -inf into 0: a banned token, an unused attention sink, a state that never decays.
_LOGARITHM = r"A_log|log_[a-z_]+"
_ADDED_TO_LOGITS = r"sinks?|alibi|(logits?|attn|attention|causal)_bias|(lm_head|predictions)(\.decoder)?\.bias"
_EXPONENT = re.compile(rf"(^|[._])({_LOGARITHM}|{_ADDED_TO_LOGITS})$")


def is_mask_or_bound(stored: Stored) -> bool:
    *_, last = stored.name.split(".")
    return bool(_MASK_OR_BOUND.search(last))


def may_hold_negative_infinity(stored: Stored) -> bool:
    is_causal_mask = stored.name.endswith(".bias") and len(stored.shape) == 4  # as GPT-2 and its kin call it
    return is_causal_mask or bool(_EXPONENT.search(stored.name[-100:]))
