"""An ordinary Accelerate script, which fits the weights 2 and -3.

Each of two ranks sees only one of the two samples, so neither can fit both weights alone.
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(2, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
loader = DataLoader(TensorDataset(torch.eye(2), torch.tensor([[2.0], [-3.0]])))
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(30):
    for inputs, targets in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
weights = accelerator.gather(accelerator.unwrap_model(model).weight.detach())
accelerator.print(accelerator.state.backend, weights.round(decimals=4).tolist())
accelerator.end_training()
