"""Fits a line on however many ranks it is started with. The script is the same for each of:

python examples/any_launcher.py
torchrun --nproc-per-node 2 examples/any_launcher.py
mpirun -n 2 python examples/any_launcher.py
srun --ntasks 2 python examples/any_launcher.py
"""

import torch
from torch.utils.data import DataLoader, TensorDataset

import gradwire as gw

world = gw.init()

torch.manual_seed(0)
inputs = torch.randn(240, 3)
dataset = TensorDataset(inputs, inputs @ torch.tensor([[1.0], [2.0], [3.0]]))
loader = DataLoader(dataset, batch_size=20, sampler=gw.Sampler(dataset))

model = gw.replicate(torch.nn.Linear(3, 1).to(world.device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(20):
    for x, y in loader:
        torch.nn.functional.mse_loss(model(x.to(world.device)), y.to(world.device)).backward()
        optimizer.step()
        optimizer.zero_grad()

local_ranks = world.gather(torch.tensor([world.local_rank])).tolist()
world.print(f"launcher {world.launcher}, size {world.size}, local ranks {local_ranks}")
world.print("slopes", *(f"{slope:.2f}" for slope in model.weight[0].tolist()))
