"""A `with` block, a decorated `forward`, and an allowlist around a sensitive layer."""

import torch
from torch import nn

import amdtune

device = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.LayerNorm(256))
        self.head = nn.Linear(256, 10)

    @amdtune.tuned
    def forward(self, x):
        hidden = self.body(x)
        with amdtune.tuned(backends=["stock"]):  # bit-identical to stock, and absent from the report
            return self.head(hidden)


net = Net().to(device, torch.float16)
x = torch.randn(128, 256, device=device, dtype=torch.float16)

with torch.inference_mode():
    with amdtune.tuned() as scope:
        net.body(x)
    print("A `with` block:", scope.report(), sep="\n")

    for _ in range(15):
        net(x)
    print("\nA decorated forward:", amdtune.report(net), sep="\n")
