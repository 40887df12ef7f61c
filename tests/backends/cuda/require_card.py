"""The first step of `make gpu-check`, whose tests would otherwise all be skipped, and pass."""

import shutil
import sys

from bngraph.backends.libraries import named_library
from bngraph.errors import Error


def missing(sanitizer):
    try:
        print(f"checking on {named_library('cuda').gpu.device.name}")
        import torch
    except (Error, ImportError) as error:
        return str(error)
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} does not see the card"
    if not shutil.which(sanitizer):
        return f"{sanitizer} is not on PATH: it comes with the CUDA toolkit"
    return None


if __name__ == "__main__":
    if reason := missing(sys.argv[1]):
        sys.exit(f"gpu-check needs a GPU, CuPy, PyTorch and compute-sanitizer: {reason}")
