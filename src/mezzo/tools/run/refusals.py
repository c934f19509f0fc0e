"""What cannot be redirected, named in one line in place of PyTorch's own error."""

import re
import traceback
from collections.abc import Iterator
from pathlib import PurePath

from mezzo.errors import MezzoError
from mezzo.tools.script.places import Owner, Place, owner_of
from mezzo.tools.script.running import chain

_NO_CUDA = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|not linked with support for cuda|'CUDA' backend"
)
_ONLY_CUDA = re.compile(r"Could not run '([\w:.]+)' with arguments from the '(?:CPU|MPS)' backend")
_CUDA_LIBRARY = re.compile(
    r"lib(cuda|cudart|cublas|cudnn|nvrtc|c10_cuda|torch_cuda)\w*\.(so|dylib)|(cuda|cudart)\w*\.dll"
)
_CUDA_MODULE = re.compile(
    r"(.*[_.])?cuda([_.].*)?|(triton|flash_attn|xformers|apex|cupy|pycuda|transformer_engine)(\..*)?"
)


class NeedsCuda(RuntimeError):
    """It is a RuntimeError, so that a script's own fallback can catch it."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} needs a real CUDA device.")
        self.what = what


def explain(ending: BaseException | None, device: str) -> MezzoError | None:
    """The error to give, if the script ended for want of CUDA."""
    for error in _causes(ending):
        what = _needing_cuda(error)
        if what is not None:
            lines = [Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
            where = next((f", at {place}," for place in reversed(lines) if place.owner is Owner.USER), "")
            return MezzoError(
                f"{what}{where} cannot be redirected to {device}. Use the script's plain PyTorch path if it has one, "
                "or run it with --device cuda."
            )
    return None


def _causes(ending: BaseException | None) -> Iterator[BaseException]:
    """An error that a script's fallback meets on its own is not caused by the one that it was handling."""
    for error in chain(ending):
        yield error
        if error.__cause__ is None:
            return


def _needing_cuda(error: BaseException) -> str | None:
    if isinstance(error, NeedsCuda):
        return error.what
    said = str(error)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in frames:
        file = PurePath(frame.f_code.co_filename)
        names = frame.f_locals
        if file.name == "cpp_extension.py" and _has_cuda_sources(frame.f_code.co_name, names):
            return f"The custom CUDA extension {names.get('name')!r}"
        if "triton" in file.parts and owner_of(str(file)) is Owner.LIBRARY and "driver" in said:
            return "A Triton kernel"
    if isinstance(error, ImportError) and (_CUDA_LIBRARY.search(said) or _CUDA_MODULE.fullmatch(error.name or "")):
        return f"The CUDA extension {error.name!r}"
    match = _ONLY_CUDA.search(said)
    if match:
        return f"The operator {match[1]}" if re.search(r"backends: \[[^\]]*\bCUDA\b", said) else None
    if _NO_CUDA.search(said):
        entry = next((frame for frame in frames if "cuda" in PurePath(frame.f_code.co_filename).parts), None)
        is_named = entry is not None and entry.f_code.co_name != "_lazy_init"
        return f"torch.cuda's {entry.f_code.co_name}" if entry and is_named else "A use of CUDA in compiled code"
    return None


def _has_cuda_sources(function: str, names: dict[str, object]) -> bool:
    sources = names.get("sources")
    listed = sources if isinstance(sources, (list, tuple)) else [sources]
    is_marked = function == "CUDAExtension" or bool(names.get("cuda_sources") or names.get("with_cuda"))
    return "name" in names and (is_marked or any(str(source).endswith((".cu", ".cuh")) for source in listed))
