"""PyTorch's `ZeroRedundancyOptimizer`, which leaves each parameter's state on one rank.

Its `state_dict` needs all of that gathered on one. We take each rank's own entries instead, under the numbers
of the whole, so that the ranks' states unite into that of a plain optimizer.
"""

import sys
from typing import Any


def local_optimizer(value: Any) -> Any:
    """The one that steps this rank's parameters. None for any other value."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    is_zero = module and isinstance(value, module.ZeroRedundancyOptimizer)
    return value.optim if is_zero and not value._overlap_with_ddp else None


def own_state(optimizer: Any) -> dict[str, Any]:
    held = (each for group in optimizer.param_groups for each in group["params"])
    local = optimizer.optim.state
    state = {number: local[each] for number, each in enumerate(held) if each in local}
    return {**sys.modules["torch"].optim.Optimizer.state_dict(optimizer), "state": state}


def is_elsewhere(optimizer: Any, parameter: Any) -> bool:
    """Whether another rank keeps the parameter's state."""
    return bool(local_optimizer(optimizer)) and optimizer._param_to_rank[parameter] != optimizer.rank
