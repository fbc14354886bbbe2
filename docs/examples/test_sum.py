import torch

from mylib.testing import Context, on_ranks


@on_ranks(2, 3, timeout=60)
def test_sum(ctx: Context) -> None:
    x = torch.tensor([ctx.rank + 1], device=ctx.device)
    assert torch.ops.mylib.car_allreduce(x).item() == sum(range(ctx.world_size + 1))
