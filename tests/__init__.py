import os

import torch

# Triton reads this when it is first imported, which transformers may do at any time.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
