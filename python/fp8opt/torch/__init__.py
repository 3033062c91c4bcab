"""Optimizers that take the place of `torch.optim`'s, with compressed state and master weights.

```python
model.to(torch.bfloat16)
optimizer = fp8opt.torch.AdamW(model.named_parameters(), lr=3e-4, max_grad_norm=1.0)
```

`AdamW`, `Adam`, `SGD`, `Adagrad`, `Lion` and `Muon` take PyTorch's arguments. Their base class, `Optimizer`,
describes the further arguments and the methods that they all have. `from_config` makes one from a DeepSpeed
configuration.
"""

from ._config import from_config
from ._muon import Muon
from ._optimizer import Optimizer
from ._optimizers import SGD, Adagrad, Adam, AdamW, Lion
from ._reports import LoadReport, StepReport

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "LoadReport",
    "Muon",
    "Optimizer",
    "StepReport",
    "from_config",
]
