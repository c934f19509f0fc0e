"""Which saved tensors may be packed. An op that is not named here keeps all of its own exact.

Packing moves a value by a share of its block's largest. That is harmless where a gradient is a smooth and bounded
function of the value, or a multiple of it. It is not for probabilities, statistics, divisors or thresholds.
"""

MIN_ELEMENTS = 2**12
"""A smaller tensor saves less than its bookkeeping takes."""

_PACKED = {
    "self": """
        Mm Gelu Silu Mish Softplus Relu LeakyRelu Pow Elu Celu PreluKernel
        MaxPool2DWithIndices MaxPool3DWithIndices AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D Glu
    """,
    "mat1": "Addmm",
    "self mat2": "Bmm",
    "batch1 batch2": "Baddbmm",
    "self other": "Mul",
    "tensor1 tensor2": "Addcmul",
    "result": "Relu Tanh",
    "input": "Convolution NativeLayerNorm FusedRmsNorm NativeGroupNorm NativeBatchNorm CudnnBatchNorm",
    # Queries and keys stay exact. Backward takes exp(query @ key - logsumexp), which would magnify their errors.
    "value output": """
        ScaledDotProductFlashAttention ScaledDotProductFlashAttentionForCpu
        ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention
    """,
    # mezzo's own functions, whose tensors go by their places.
    "0": "mezzo_linear mezzo_convolution mezzo_gelu mezzo_Matmul",
    "2": "mezzo_attention",
}
PACKED: dict[str, set[str]] = {}
"""For the name of a node of autograd's graph, the names of the tensors that it may keep in 8 bits."""
for _tensors, _nodes in _PACKED.items():
    for _node in _nodes.split():
        PACKED.setdefault(_node, set()).update(_tensors.split())

BY_CHANNEL = frozenset({"NativeGroupNorm", "NativeBatchNorm", "CudnnBatchNorm"})
"""These scale each channel up by its own factor, so a block must not mix channels."""

STEEP = frozenset({"Log", "Log2", "Log10", "Sqrt", "Rsqrt", "Reciprocal", "Logit", "Xlogy", "BinaryCrossEntropy"})
"""These weigh their operand's small values most. So do a division and a power below 1."""

POINTWISE = frozenset(
    """
    Add Sub Rsub Mul Div Neg Pow Abs Clamp ClampMin ClampMax Where MaskedFill Relu Softplus Tanh Sigmoid Exp
    ToCopy Clone Alias View UnsafeView ReshapeAlias AsStrided T Transpose Permute Expand Squeeze Unsqueeze Slice Select
    Split SplitWithSizes Unbind Cat Stack Repeat Flip Roll Tril Triu ConstantPadNd
    WeightNormInterface mezzo_Cast mezzo_Reuse mezzo_Round
    """.split()  # noqa: SIM905
)
"""Each of their values comes from one value of each operand."""

# A compiled backward is a graph of aten ops. These names lack the "_backward" of a derivative's op.

SMOOTH_OPS = frozenset(
    """
    add sub rsub neg mul addcmul cat stack sum native_dropout mm addmm bmm baddbmm linear convolution
    gelu silu mish softplus tanh glu native_layer_norm _fused_rms_norm rms_norm
    max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d
    """.split()  # noqa: SIM905
)
COPYING_OPS = frozenset({"_to_copy", "convert", "clone", "_unsafe_view", "convert_element_type"})
SIGN_OPS = frozenset({"relu", "leaky_relu", "elu", "threshold", "_prelu_kernel"})
"""They may ask whether a saved value is positive, but not whether a sum of some is."""
BY_CHANNEL_OPS = frozenset(
    """
    native_group_norm native_batch_norm cudnn_batch_norm
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    """.split()  # noqa: SIM905
)
RELATIVE_OPS = frozenset({"exp", "_softmax", "_safe_softmax", "_log_softmax", "sigmoid", "rsqrt", "reciprocal", "log"})
"""Their results are probabilities or statistics."""
