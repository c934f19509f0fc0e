"""Running PyTorch code without its arithmetic: ops return placeholder tensors, and a tracker counts them."""

import functools
import gc
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from mezzo import hardware
from mezzo._torch import ops, tracing
from mezzo._torch.modes import without_function_modes
from mezzo._torch.ops import OpOverload
from mezzo._torch.shared_setting import SharedSetting
from mezzo.errors import UsageError, warn
from mezzo.kernels import frozen, frozen_on_gpu
from mezzo.kernels.masks import is_dropout_mask
from mezzo.kernels.operands import Args, Kwargs, tensors_in
from mezzo.kernels.steps import dispatch
from mezzo.kernels.steps.work import Work
from mezzo.tools.memory.placeholders import CPU, Output, PlaceholderMemory, Result, Shapes
from mezzo.tools.memory.tracker import MemoryTracker

aten = torch.ops.aten

# Code branches on tokens, positions, masks and step counts, so small tensors that no weight affects are computed.
_MAX_COMPUTED = 2**14
_MAX_COMPUTED_INDICES = 2**21
_INDEX_DTYPES = (torch.int64, torch.int32, torch.bool)

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


class DryRun(tracing.DispatchMode):
    """Make one with `dry_running`, and enter it around the code to be counted."""

    def __init__(self) -> None:
        super().__init__()
        self.tracker = MemoryTracker()
        self._placeholders = PlaceholderMemory()
        self._shapes = Shapes()
        self._overwritten: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._from_forward: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._in_forward = False
        self._is_fusing = False

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Here a missing value is an error. Elsewhere it only feeds checks and step sizes, and reads as 1."""
        self._in_forward = True
        try:
            with _DirectReads(self.has_values):
                yield
        finally:
            self._in_forward = False

    @contextmanager
    def fusing(self) -> Iterator[list[Tensor]]:
        """For fp8's compiled casts, which hold only what they write in 8 bits. Put the block's results in the list."""
        results: list[Tensor] = []
        self._is_fusing = True
        try:
            yield results
        finally:
            self._is_fusing = False
        self.tracker.record(ops.TO_COPY, [], results)

    def has_values(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return tensor.is_cpu and storage not in self._placeholders and storage not in self._overwritten

    def forget_values(self, tensor: Tensor) -> None:
        self._overwritten.add(tensor.untyped_storage())

    def has_leaked(self) -> bool:
        """Whether a placeholder tensor from the user's code is still held."""
        if self._from_forward:
            gc.collect()  # It may belong to a copy of the model, which is a reference cycle.
        return bool(self._from_forward)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # A subclass first turns the op into ops on plain tensors.
        kwargs = kwargs or {}
        # Composite ops arrive whole only where autograd is skipped, as inside a subclass.
        if op.namespace == "aten" and ops.is_composite(op, "CPU"):
            with self:
                return op.decompose(*args, **kwargs)
        with without_function_modes():
            operands = tensors_in(args, kwargs)
            if any(operand.layout is not torch.strided for operand in operands):
                raise _untraceable(f"{op} takes a sparse tensor")
            if self._in_forward and torch.is_grad_enabled():
                self._refuse_foreign_parameters(operands)
            if _touches_no_values(op) or _stays_on_meta(operands, kwargs):
                return op(*args, **kwargs)
            returned = self._run(op, args, kwargs, operands)
            results = tensors_in((returned,), {})
            if self._is_fusing and op is not ops.SCALED_MM:
                results = [result for result in results if result.itemsize == 1]
            self.tracker.record(op, operands, results)
            if op in (frozen.linear, frozen.matmul) and hardware.sizing_for_cuda.get():
                self.tracker.hold_briefly(_unpacked_bytes(op, *args))
            return returned

    def _run(self, op: OpOverload, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> Any:
        if op is aten.lift_fresh.default:  # Announces a tensor made from a list or an array.
            return args[0]
        if op is aten.index.Tensor:
            args = (args[0], [index for given in args[1] for index in self._positions(given)])
        computable = all(map(self.has_values, operands)) and kwargs.get("device") in (None, CPU)
        if op is ops.UNIQUE and not computable:
            # mezzo's 16-bit embedding calls this. At the worst, every token is distinct.
            return args[0].new_empty(args[0].numel()), torch.empty_like(args[0], dtype=torch.int64), torch.empty(0)
        if op is is_dropout_mask:  # It is asked only of a factor that was filled in place.
            return op(*args) if computable else True
        if op is aten._foreach_norm.Scalar and not computable and len(operands) > 1:
            # A large model's gradients come in thousands of chunks, and one unknown number will do for all.
            chunk = [next(operand for operand in operands if not self.has_values(operand))]
            return self._run(op, (chunk, *args[1:]), kwargs, chunk) * len(operands)
        if not ops.has_results(op):
            return op(*args, **kwargs) if computable else self._skip_writes(op, args, kwargs)
        result = self._shapes.result(op, args, kwargs)
        if computable and (result is None or all(map(_is_small, result.outputs))):
            return op(*args, **kwargs)
        if result is None:
            if op is ops.ITEM and not self._in_forward:
                return torch.ones((), dtype=args[0].dtype).item()
            raise _untraceable(f"{op} needs the values of a tensor")
        self._skip_writes(op, args, kwargs)
        return self._imitate(op, result, operands)

    def _imitate(self, op: OpOverload, result: Result, operands: list[Tensor]) -> Any:
        def tensor(output: Output) -> Tensor:
            if output.operand is None:
                return self._new(output)
            operand = operands[output.operand]
            if not ops.written_arguments(op):  # A view that its schema does not declare.
                return operand.as_strided(output.shape, output.strides)
            return operand if operand.shape == output.shape else operand.set_(self._new(output))  # type: ignore[call-overload]

        leaves = [tensor(leaf) if isinstance(leaf, Output) else leaf for leaf in result.leaves]
        return leaves[0] if result.structure.is_leaf() else result.structure.unflatten(leaves)

    def _new(self, like: Output) -> Tensor:
        tensor = self._placeholders.tensor(like)
        if self._in_forward:
            self._from_forward.add(tensor.untyped_storage())
        return tensor

    def _skip_writes(self, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
        for name, place in ops.written_arguments(op).items():
            for tensor in tensors_in((args[place] if place < len(args) else kwargs.get(name),), {}):
                self.forget_values(tensor)

    def _positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """A mask as the positions it picks, whose shapes tell how many there are."""
        is_known_mask = index is not None and index.dtype is torch.bool and self.has_values(index)
        return index.nonzero(as_tuple=True) if index is not None and is_known_mask else (index,)

    def _refuse_foreign_parameters(self, operands: list[Tensor]) -> None:
        """Backward would leave a placeholder gradient on a tensor of the user's."""
        for operand in operands:
            if operand.requires_grad and operand.numel() and operand not in self.tracker:
                raise UsageError(
                    f"The loss uses a trainable tensor from outside the model that it was given{_users_line()}. "
                    "Call the model that arrives as its first argument, and put all that trains inside that model."
                )


def running() -> DryRun | None:
    """The one that this thread is in."""
    return next((mode for mode in tracing.dispatch_modes() if isinstance(mode, DryRun)), None)


@contextmanager
def dry_running() -> Iterator[DryRun]:
    dry_run = DryRun()
    with _step_kernels_idle.held(None), _compiler_idle.held(None):
        yield dry_run
    if dry_run.has_leaked():
        warn(
            "Something outside the model, such as a cache, kept a tensor that was made during the prediction. "
            "It has no values and reads as zeros, so clear that cache before any real run."
        )


def _idle_step_kernels(_: None) -> Callable[[], None]:
    """They work in place on bare addresses, where no mode sees them. Other threads' steps still run."""
    run = dispatch.run

    def run_unless_dry(works: Iterable[Work]) -> None:
        if running() is None:
            run(works)

    dispatch.run = run_unless_dry
    return lambda: setattr(dispatch, "run", run)


def _idle_compiler(_: None) -> Callable[[], None]:
    """Under a dispatch mode it would mark each function as one to skip for good. Other threads run eagerly too."""
    stance = torch.compiler.set_stance("force_eager")  # Making one sets it, and leaving it restores.
    return lambda: stance.__exit__(None, None, None)


_step_kernels_idle = SharedSetting(_idle_step_kernels)
_compiler_idle = SharedSetting(_idle_compiler)


class _DirectReads(TorchFunctionMode):
    """Catches the methods that read memory without dispatching an op."""

    _METHODS = frozenset({Tensor.tolist, Tensor.numpy, Tensor.__array__})

    def __init__(self, has_values: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._has_values = has_values

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if func in self._METHODS and not self._has_values(args[0]):
            raise _untraceable(f"{func.__name__}() needs the values of a tensor")
        return func(*args, **(kwargs or {}))


@functools.cache
def _touches_no_values(op: OpOverload) -> bool:
    return (ops.is_view(op) and op is not aten.lift_fresh.default) or op.namespace == "profiler"


def _stays_on_meta(operands: list[Tensor], kwargs: Kwargs) -> bool:
    device = kwargs.get("device")
    if device is not None:
        return bool(device.type == "meta")
    return bool(operands) and all(operand.is_meta for operand in operands)


def _unpacked_bytes(op: OpOverload, inputs: Tensor, codes: Tensor, scales: Tensor, last: Any) -> int:
    """The values that a GPU unpacks for cuBLAS. A CPU's kernels take a small panel at a time."""
    is_linear = op is frozen.linear
    columns = inputs.size(-1) if is_linear else last
    return inputs.itemsize * frozen_on_gpu.unpacked_values(inputs.shape[:-1].numel(), len(codes), columns, is_linear)


def _is_small(output: Output) -> bool:
    return output.shape.numel() <= (_MAX_COMPUTED_INDICES if output.dtype in _INDEX_DTYPES else _MAX_COMPUTED)


def _untraceable(cause: str) -> UsageError:
    cause = cause.replace(str(ops.ITEM), "item(), or an `if` on a tensor,")
    return UsageError(
        f"Cannot predict memory: {cause}{_users_line()}, and a prediction has only the shapes of dense tensors. "
        "For the prediction, replace that line with one whose shapes are fixed at their largest."
    )


def _users_line() -> str:
    for frame in reversed(traceback.extract_stack()):
        if not any(Path(frame.filename).is_relative_to(library) for library in _LIBRARIES):
            return f" at {frame.filename}:{frame.lineno}"
    return ""
