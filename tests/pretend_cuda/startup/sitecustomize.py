"""Python runs this at start-up when its folder is on PYTHONPATH, which is how child processes get the device.

It waits for `import torch`, so a process that never imports torch stays fast, and one that sets variables such as
OMP_NUM_THREADS first is still obeyed.
"""

import ctypes
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        # PyTorch looks for a CUDA backend once, while it is imported.
        library = ctypes.CDLL(os.environ["PRETEND_CUDA_LIBRARY"])
        super().exec_module(module)

        import pretend_cuda_bindings

        pretend_cuda_bindings.install(library)


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


if "PRETEND_CUDA_LIBRARY" in os.environ:
    sys.meta_path.insert(0, TorchFinder)
