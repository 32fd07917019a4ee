"""aten.conv2d on torch:cpu (torch 2.13.0+cpu). Trigger: padding is unequal per axis
Exits 1 while the fault is there, 0 once it is gone, and 2 if it could not run."""
import sys

sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))
import faulty_torch
import numpy as np
import torch
import torch.nn.functional as F
device = 'cpu'

def model(x, w, bias):
    y = F.conv2d(x, w, bias, padding=[0, 1])
    return (y,)

x = torch.ones((1, 1, 1, 1), device=device)
w = torch.ones((1, 1, 1, 1), device=device)
bias = torch.ones((1,), device=device)
outputs = model(x, w, bias)
actual = outputs[0].numpy(force=True)

expected = np.array([[[[1.0, 2.0, 1.0]]]], np.float32)
wrong = ~np.isclose(actual, expected, rtol=0, atol=0.00098, equal_nan=True)
print("expected:", expected, "got:", actual, sep="\n")
print(f"{np.sum(wrong)} of {np.size(wrong)} elements are wrong")
sys.exit(1 if wrong.any() else 0)
