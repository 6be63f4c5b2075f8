"""What a tool's own library computes from the model that it wrote. Nothing here uses ffn_inspect."""

import torch

from tools.quantizers.sources import HIDDEN_SIZE, VOCABULARY

Outputs = dict[str, torch.Tensor]


def inputs() -> torch.Tensor:  # [tokens, hidden]
    """Values that 16-bit floats hold exactly, since some libraries compute in nothing wider."""
    return torch.randn(8, HIDDEN_SIZE, generator=torch.Generator().manual_seed(2)).bfloat16().float()


def tokens() -> torch.Tensor:
    return torch.randint(2, VOCABULARY, (8,), generator=torch.Generator().manual_seed(3))


@torch.no_grad()
def compute(model: torch.nn.Module, ffn: str, dtype: torch.dtype = torch.float32) -> Outputs:
    model.eval()
    logits = model(tokens()[None]).logits
    output = model.get_submodule(ffn)(inputs()[None].to(dtype))
    if isinstance(output, tuple):  # some mixtures add their router's logits
        output = output[0]
    return record(output[0], logits[0])


def record(output: torch.Tensor, logits: torch.Tensor) -> Outputs:
    return {"input": inputs(), "output": output, "tokens": tokens(), "logits": logits}
