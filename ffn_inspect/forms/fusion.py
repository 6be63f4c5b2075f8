"""How one matrix can hold both gate and up."""

from typing import Literal

Fused = Literal["gate_first", "up_first", "interleaved"]


def fused_rows(order: str, width: int) -> dict[str, range]:
    """Where gate and up lie among the outputs of a fused matrix."""
    if order.startswith("interleaved"):
        first, second = range(0, 2 * width, 2), range(1, 2 * width, 2)
    else:
        first, second = range(width), range(width, 2 * width)
    if order.endswith("up_first"):
        return {"gate": second, "up": first}
    return {"gate": first, "up": second}
