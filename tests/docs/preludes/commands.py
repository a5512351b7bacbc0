import torch

import gradwire as gw

trained = gw.shard(torch.nn.Linear(8, 8))
gw.save("run/latest", {"model": trained, "ema": gw.EMA(trained, decay=0.9)})
model = torch.nn.Linear(8, 8)
