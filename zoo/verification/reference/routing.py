"""Settling the reference's near ties between experts our way. Either choice is right, but the outputs are far apart."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# In logits: well above float32's rounding, and too little to excuse a wrong rule.
TIE = 2e-4


class _Handicap(TorchFunctionMode):
    """Lowers the result of the one projection in a router, which no hook can reach."""

    def __init__(self, amounts: torch.Tensor) -> None:
        super().__init__()
        self._amounts = amounts

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result - self._amounts.reshape(result.shape) if function is torch.nn.functional.linear else result


def settle_ties(router: Any, arguments: Any, result: Any, our_ids: torch.Tensor) -> tuple[Any, str]:
    """The router's result, with ties going to `our_ids` [tokens, top k], and a note on any choices that differed."""
    disputed = _disputed(result, our_ids)
    if not disputed.any():
        return result, ""
    others = torch.ones(len(our_ids), len(getattr(router, "proj", router).weight)).scatter(1, our_ids, 0)
    with _Handicap(TIE * others * disputed[:, None]):
        result = router.forward(*arguments)
    left = int(_disputed(result, our_ids).sum())
    return result, f"other experts for {left} tokens" if left else f"experts tied for {int(disputed.sum())} tokens"


def _disputed(result: Any, our_ids: torch.Tensor) -> torch.Tensor:
    (their_ids,) = (part for part in result if not part.is_floating_point())
    return (their_ids.reshape(len(our_ids), -1).sort().values != our_ids.sort().values).any(dim=-1)
