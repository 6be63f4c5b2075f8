"""How the rivals of a model's forms fared on a text. Nothing here needs torch."""

from typing import Literal

from msgspec import Struct

from ffn_inspect.forms import Form

Task = Literal["next_token", "masked_tokens", "masked_spans", "infilling", "continuation"]
Verdict = Literal["better", "worse", "tied", "doubtful"]  # the last has a lower loss that proves nothing
Status = Literal["fits", "beaten", "unknown"]

# In nats a token. A smaller difference decides nothing, however certain it is. docs/activations.md derives it.
MARGIN = 0.05


class Rival(Struct, frozen=True, kw_only=True):
    """Losses are means in nats a token. They are not finite if the rival made the model overflow."""

    name: str
    form: Form
    arrangement: str | None  # how it differs in a way that no form can express, such as gate and up swapped
    places: tuple[str, ...]  # the FFNs that it was put into, such as `model.layers.N.mlp`
    loss: float
    difference: float  # from the config's loss; negative is better
    standard_error: float
    uncertainty: float  # half of the interval around `difference` that allows for the number of rivals
    verdict: Verdict


class Contest(Struct, frozen=True, kw_only=True):
    """All FFNs that have one form, against its rivals."""

    form: Form
    places: tuple[str, ...]
    status: Status
    reason: str | None = None  # why it is unknown
    best: str | None = None  # the name of the rival that beat the config
    tied: tuple[str, ...] = ()  # the rivals that the text cannot tell from the winner: `best`, or else the config
    rivals: tuple[Rival, ...] = ()  # from the lowest loss


class Rivals(Struct, frozen=True, kw_only=True):
    task: Task | None = None
    tokens: int = 0  # that the model was asked to predict
    loss: float | None = None  # of the model as it is
    context_free_loss: float | None = None  # of predicting each token by its frequency in the text
    contests: tuple[Contest, ...]

    @property
    def status(self) -> Status:
        statuses = {contest.status for contest in self.contests}
        if "beaten" in statuses:
            return "beaten"
        return "fits" if statuses == {"fits"} else "unknown"
