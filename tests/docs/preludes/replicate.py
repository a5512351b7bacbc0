import torch

precision = "fp16"
weight = torch.nn.Parameter(torch.ones(4))
optimizer = torch.optim.SGD([weight], lr=0.1)
loss = weight.square().sum()
