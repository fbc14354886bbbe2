"""A small model with every kind of sharding, a replicated norm and a tied head."""

import functools

import torch
from torch import nn

from mylib.nn import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

VOCABULARY, WIDTH, HIDDEN = 22, 8, 14
PLAN = {
    "embed": VocabParallelEmbedding.from_module,
    "up": ColumnParallelLinear.from_module,
    "down": RowParallelLinear.from_module,
    "head": functools.partial(ColumnParallelLinear.from_module, gather_output=True),
}


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.norm(x + self.down(self.up(x).tanh())))


def whole_model(ctx, seed=0):
    torch.manual_seed(seed)
    return LanguageModel().to(ctx.device)


def plan_with(**options):
    return {name: functools.partial(make, **options) for name, make in PLAN.items()}


def loss_of(model, seed):
    tokens = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(seed))
    given, wanted = tokens.to(next(model.parameters()).device)
    return nn.functional.cross_entropy(model(given), wanted)
