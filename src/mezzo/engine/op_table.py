"""Which rule each PyTorch function follows. The lists are CUDA autocast's, applied on every device."""

import enum

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo._torch.compiler import constant_when_compiled


class Rule(enum.IntEnum):
    PRODUCT = enum.auto()
    """Operands are cast to the compute dtype."""
    FP32_AS_ON_CUDA = enum.auto()
    """Operands are widened, as CUDA autocast does by itself."""
    FP32 = enum.auto()
    """Operands are widened, where CUDA autocast would round, refuse or find no 16-bit kernel."""
    CROSS_ENTROPY = enum.auto()
    """As `FP32`, with a route for large vocabularies."""
    GELU = enum.auto()
    """No cast, but a route for 16-bit inputs."""
    WIDEST = enum.auto()
    """Operands are cast to the widest among them."""
    INTO_FIRST = enum.auto()
    """Operands are cast to the dtype of the tensor that is written in place."""
    SAME_DTYPE = enum.auto()
    """The result keeps the input's dtype as on CUDA, where CPU autocast would lift it to fp32."""
    STATISTICS = enum.auto()
    """Weights and running statistics meet in fp32, and the input keeps its dtype."""
    LOOKUP = enum.auto()
    """The gradients of repeated rows add up in fp32, as they do on CUDA."""
    COMPOSITE = enum.auto()
    """A Python function whose inner ops each follow their own rule."""
    PYTHON_METHOD = enum.auto()
    """No cast. `torch.compile` can trace it only when it is called as a method."""
    UNCAST = enum.auto()
    """Autocast is off: backward keeps the dtypes that forward chose, and padding only copies."""
    CONVERSION = enum.auto()
    """No cast of ours. It shows which weights a model wants in fp32."""
    UNTRACKED_WRITE = enum.auto()
    """May change a weight without moving its version counter."""


_NAMES = {
    Rule.PRODUCT: """
        linear matmul __matmul__ __rmatmul__ mm bmm mv addmm addmv addr addbmm baddbmm einsum inner vecdot
        chain_matmul multi_dot grouped_mm _grouped_mm prelu scaled_dot_product_attention convolution _convolution
        conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
        lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    """,
    Rule.FP32_AS_ON_CUDA: """
        acos arccos asin arcsin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt square
        pow __pow__ __rpow__ __rdiv__ __rtruediv__ softplus
        sum sum_to_size prod cumsum cumprod trapz trapezoid cumulative_trapezoid
        logsumexp softmax softmin log_softmax
        layer_norm native_layer_norm rms_norm group_norm local_response_norm
        norm vector_norm matrix_norm frobenius_norm nuclear_norm normalize renorm
        dist pdist cdist pairwise_distance cosine_similarity
        nll_loss poisson_nll_loss gaussian_nll_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
        cosine_embedding_loss hinge_embedding_loss margin_ranking_loss multi_margin_loss soft_margin_loss
        multilabel_margin_loss multilabel_soft_margin_loss triplet_margin_loss
        triplet_margin_with_distance_loss binary_cross_entropy_with_logits
    """,
    Rule.FP32: """
        binary_cross_entropy ctc_loss gumbel_softmax quantile nanquantile
        affine_grid matrix_exp
        complex polar view_as_complex det logdet slogdet lu lu_factor pinv solve_triangular
        fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn irfftn hfft ihfft stft
        cholesky cholesky_ex cholesky_inverse cholesky_solve cond eig eigh eigvals eigvalsh geqrf
        householder_product inv inv_ex inverse lstsq lu_solve matrix_rank orgqr ormqr pinverse qr solve svd
        svdvals tensorinv tensorsolve triangular_solve
    """,
    Rule.WIDEST: """
        addcdiv addcmul atan2 arctan2 bilinear cross dot vdot tensordot grid_sample grid_sampler
        lerp index_add index_copy index_put masked_scatter scatter scatter_add
    """,
    Rule.SAME_DTYPE: """
        trace avg_pool3d adaptive_avg_pool3d max_pool3d max_unpool1d max_unpool2d max_unpool3d
        adaptive_max_pool3d adaptive_max_pool3d_with_indices fractional_max_pool2d fractional_max_pool3d
        fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices
    """,
    Rule.INTO_FIRST: "__setitem__ lerp_ index_add_ index_copy_ index_put_ masked_scatter_ scatter_ scatter_add_",
    Rule.LOOKUP: "__getitem__ index_select gather",
    Rule.STATISTICS: "batch_norm instance_norm",
    Rule.UNCAST: "pad",
    Rule.COMPOSITE: "multi_head_attention_forward",
    Rule.UNTRACKED_WRITE: "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_",
}

_NAMESPACES = (torch, Tensor, F, torch._C._nn, torch.linalg, torch.special, torch.fft)

RULES: dict[object, Rule] = {
    function: rule
    for rule, names in _NAMES.items()
    for name in names.split()
    for namespace in _NAMESPACES
    if callable(function := getattr(namespace, name, None))
}
del RULES[torch.cond]  # Control flow, which shares its name with linalg.cond.
RULES[Tensor.to] = RULES[Tensor.float] = Rule.CONVERSION
RULES[Tensor.unflatten] = Rule.PYTHON_METHOD
RULES[torch.sparse.mm] = RULES[torch.sparse.addmm] = Rule.FP32
RULES[F.embedding] = RULES[F.embedding_bag] = Rule.LOOKUP
RULES[F.cross_entropy] = Rule.CROSS_ENTROPY
RULES[F.gelu] = Rule.GELU
RULES[F.interpolate] = Rule.FP32_AS_ON_CUDA
RULES.update(dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), Rule.UNCAST))
RULES.update(dict.fromkeys((Tensor.data.__get__, Tensor.data.__set__), Rule.UNTRACKED_WRITE))  # type: ignore[attr-defined]


@constant_when_compiled  # The compiler's own lookup misses some of Tensor's operators.
def rule_for(function: object) -> Rule | None:
    return RULES.get(function)
