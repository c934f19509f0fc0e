"""Which rule each aten op follows. The lists are CUDA autocast's, applied on every device.

An op that PyTorch composes of others, such as `square` or `softmin`, follows the rules of its parts.
"""

import enum


class Rule(enum.Enum):
    MATMUL = enum.auto()
    """Operands are cast to the compute dtype."""
    FP32_AS_ON_CUDA = enum.auto()
    """Operands are widened, as CUDA autocast does by itself."""
    NORM = enum.auto()
    """As `FP32_AS_ON_CUDA`. In a lean model, the result is rounded to the dtype of 16-bit weights."""
    POWER = enum.auto()
    """As `FP32_AS_ON_CUDA`. In a lean model, a term of an activation's polynomial keeps its dtype."""
    SOFTMAX = enum.auto()
    """As `FP32_AS_ON_CUDA`. In a lean model, backward keeps attention's weights in 16 bits."""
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
    SCATTERED_SUM = enum.auto()
    """As `WIDEST`, or in place as `INTO_FIRST`. A row's many terms add up in fp32."""
    SAME_DTYPE = enum.auto()
    """The result keeps the input's dtype as on CUDA, where CPU autocast would lift it to fp32."""
    STATISTICS = enum.auto()
    """Weights and running statistics meet in fp32, and the input keeps its dtype."""
    LOOKUP = enum.auto()
    """The gradients of repeated rows add up in fp32, as they do on CUDA."""
    EMBEDDING_BAG = enum.auto()
    """As `LOOKUP`, with per-sample weights that must match the table."""
    SIGMOID = enum.auto()
    """As `FP32`, unless it gates an activation."""
    NEW = enum.auto()
    """A new tensor of random draws or positions is fp32."""
    DRAW_IN_PLACE = enum.auto()
    """The draws are made in fp32."""
    UNCAST = enum.auto()
    """It only copies, where CPU autocast would widen it."""


_NAMES = {
    Rule.MATMUL: """
        linear matmul mm bmm mv addmm addmv addr addbmm baddbmm einsum inner linalg_vecdot chain_matmul
        linalg_multi_dot _grouped_mm prelu scaled_dot_product_attention convolution _convolution
        conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
        lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    """,
    Rule.FP32_AS_ON_CUDA: """
        acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt softplus
        sum prod cumsum cumprod trapezoid cumulative_trapezoid logsumexp log_softmax
        special_softmax special_log_softmax native_layer_norm
        norm linalg_vector_norm frobenius_norm nuclear_norm renorm dist pdist cdist pairwise_distance cosine_similarity
        nll_loss nll_loss2d nll_loss_nd poisson_nll_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
        cosine_embedding_loss hinge_embedding_loss margin_ranking_loss multi_margin_loss soft_margin_loss
        multilabel_margin_loss triplet_margin_loss binary_cross_entropy_with_logits
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
        upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    """,
    Rule.FP32: """
        binary_cross_entropy ctc_loss quantile nanquantile affine_grid_generator _sparse_mm _sparse_addmm
        complex polar view_as_complex stft normal multinomial poisson binomial _standard_gamma _sample_dirichlet
        fft_fft fft_ifft fft_fft2 fft_ifft2 fft_fftn fft_ifftn fft_rfft fft_irfft fft_rfft2 fft_irfft2
        fft_rfftn fft_irfftn fft_hfft fft_ihfft fft_hfft2 fft_ihfft2 fft_hfftn fft_ihfftn
        histogram histogramdd multilabel_margin_loss_forward special_ndtri special_log_ndtr special_erfcx special_zeta
        cholesky cholesky_inverse cholesky_solve geqrf inverse logdet lu_solve _lu_with_info orgqr ormqr pinverse qr
        svd triangular_solve linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig linalg_eigh
        linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq linalg_lu
        linalg_lu_factor linalg_lu_solve linalg_matrix_exp linalg_matrix_norm linalg_matrix_rank linalg_matrix_sqrth
        linalg_norm linalg_pinv linalg_qr linalg_slogdet linalg_solve linalg_solve_triangular linalg_svd
        linalg_svdvals linalg_tensorinv linalg_tensorsolve linalg_ldl_factor linalg_ldl_factor_ex
        linalg_ldl_solve linalg_lu_factor_ex linalg_solve_ex linalg_vander
    """,
    Rule.WIDEST: """
        addcdiv addcmul atan2 bilinear cross linalg_cross dot vdot tensordot grid_sampler _weight_norm
        lerp index_copy index_put masked_scatter scatter scatter_reduce index_reduce put heaviside isclose allclose
        grid_sampler_2d grid_sampler_3d
    """,
    Rule.SAME_DTYPE: """
        trace avg_pool3d adaptive_avg_pool3d max_pool3d max_unpool2d max_unpool3d
        adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d fake_quantize_per_tensor_affine
    """,
    Rule.INTO_FIRST: "lerp_ index_copy_ index_put_ masked_scatter_ scatter_ scatter_reduce_ index_reduce_ put_",
    Rule.SCATTERED_SUM: "index_add index_add_ scatter_add scatter_add_",
    Rule.LOOKUP: "embedding index index_select gather",
    Rule.EMBEDDING_BAG: "embedding_bag",
    Rule.STATISTICS: "batch_norm native_batch_norm instance_norm",
    Rule.NORM: "layer_norm rms_norm group_norm",
    Rule.POWER: "pow",
    Rule.SOFTMAX: "softmax",
    Rule.CROSS_ENTROPY: "cross_entropy_loss",
    Rule.GELU: "gelu",
    Rule.SIGMOID: "sigmoid",
    Rule.NEW: "rand randn randint rand_like randn_like randint_like arange linspace logspace",
    Rule.DRAW_IN_PLACE: "uniform_ normal_ exponential_ cauchy_ log_normal_ geometric_",
    Rule.UNCAST: """
        pad reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    """,
}

RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
AS_ON_CUDA = (Rule.FP32_AS_ON_CUDA, Rule.NORM, Rule.POWER, Rule.SOFTMAX)

_PYTHON_MATMULS = ("rmatmul", "grouped_mm", "multi_dot", "vecdot", "multi_head_attention_forward")


def is_matmul_function(function: object) -> bool:
    """Of a function as Python code calls it, such as `F.linear` or `Tensor.__matmul__`."""
    name = getattr(function, "__name__", "").strip("_")
    return RULES.get(name) is Rule.MATMUL or name in _PYTHON_MATMULS
