"""What each operator means, once: its options, shapes, integer parameters and NumPy reference."""

import importlib
import pkgutil

from litejit.ops import dtypes, fixed_point
from litejit.ops.activations import (
    Clamp,
    Elu,
    Gelu,
    HardSwish,
    LeakyRelu,
    Logistic,
    Relu,
    Relu0To1,
    Relu6,
    ReluN1To1,
    Tanh,
)
from litejit.ops.audio import AudioSpectrogram, Mfcc
from litejit.ops.base import OPERATORS, Elementwise, Operator, Runner, Unknown, evaluate, operator
from litejit.ops.binary import (
    Add,
    Additive,
    AddN,
    Arithmetic,
    Atan2,
    Binary,
    Div,
    FloorDiv,
    FloorMod,
    Maximum,
    Minimum,
    Mul,
    Pow,
    Prelu,
    SquaredDifference,
    Sub,
)
from litejit.ops.bits import Bitcast, BitwiseXor, RightShift
from litejit.ops.comparison import (
    Comparison,
    Equal,
    Greater,
    GreaterEqual,
    Less,
    LessEqual,
    LogicalAnd,
    LogicalOr,
    NotEqual,
    Select,
    SelectV2,
)
from litejit.ops.control import AssignVariable, CallOnce, ControlFlow, If, ReadVariable, VarHandle, While
from litejit.ops.conversion import Cast, Dequantize, Quantize
from litejit.ops.convolution import (
    Conv2D,
    Convolution,
    Convolution2DTransposeBias,
    DepthwiseConv2D,
    TransposeConv,
    Transposed,
)
from litejit.ops.creation import BroadcastArgs, Fill, OneHot, Range, Rank, ShapeOf, ZerosLike
from litejit.ops.custom import Custom, register_operator
from litejit.ops.detection import DetectionPostProcess
from litejit.ops.execution import Executor, run_graph
from litejit.ops.fake_quant import FakeQuant
from litejit.ops.fixed_point import Multiplier
from litejit.ops.fused import Activation, Fused
from litejit.ops.gathering import DynamicUpdateSlice, EmbeddingLookup, Gather, GatherNd
from litejit.ops.genai import ScaledDotProductAttention, UpdateExternalKvCache
from litejit.ops.joining import Concatenation, Joining, Pack
from litejit.ops.local_response import LocalResponseNormalization
from litejit.ops.maths import (
    Abs,
    Ceil,
    ComplexAbs,
    Cos,
    Exp,
    Floor,
    Imag,
    Log,
    LogicalNot,
    Neg,
    Real,
    Round,
    Rsqrt,
    Sign,
    Sin,
    Sqrt,
    Square,
)
from litejit.ops.matmul import BatchMatmul, FullyConnected
from litejit.ops.mediapipe import MaxPoolingWithArgmax2D, MaxUnpooling2D
from litejit.ops.normalization import L2Normalization, LogSoftmax, Softmax
from litejit.ops.padding import BatchToSpaceNd, Bordered, MirrorMode, MirrorPad, Pad, PadV2, SpaceToBatchNd
from litejit.ops.pooling import AveragePool2D, L2Pool2D, MaxPool2D, Pool
from litejit.ops.quantization import Bounds, dequantize, quantize
from litejit.ops.quantizer_tools import HadamardRotation, NumericVerify
from litejit.ops.ranking import ArgExtreme, ArgMax, ArgMin, Cumsum, TopkV2
from litejit.ops.rearranging import MatrixDiag, MatrixSetDiag, ReverseSequence
from litejit.ops.recurrent.base import Recurrent, Stateful
from litejit.ops.recurrent.lstm import BidirectionalSequenceLstm, Lstm, LstmKernel, UnidirectionalSequenceLstm
from litejit.ops.recurrent.rnn import BidirectionalSequenceRnn, Rnn, UnidirectionalSequenceRnn
from litejit.ops.recurrent.svdf import Svdf
from litejit.ops.reduction import Mean, ReduceAll, ReduceAny, ReduceMax, ReduceMin, ReduceProd, Reduction, Sum
from litejit.ops.reshaping import (
    BroadcastTo,
    Densify,
    DepthToSpace,
    ExpandDims,
    Movement,
    Permuting,
    Reshape,
    Reshaping,
    ReverseV2,
    SpaceToDepth,
    Squeeze,
    Tile,
    Transpose,
)
from litejit.ops.resize import Resize, ResizeBilinear, ResizeNearestNeighbor
from litejit.ops.sampling import Multinomial, RandomStandardNormal, RandomUniform
from litejit.ops.scattering import (
    Combiner,
    EmbeddingLookupSparse,
    ScatterNd,
    SegmentSum,
    SparseToDense,
    UnsortedSegmentMax,
    UnsortedSegmentMin,
    UnsortedSegmentProd,
    UnsortedSegmentSum,
)
from litejit.ops.searching import Bucketize, HashtableLookup, Unique, Where
from litejit.ops.slicing import Slice, Slicing, Split, Splitting, SplitV, StridedSlice, Unpack
from litejit.ops.spectral import Rfft2D
from litejit.ops.suppression import NonMaxSuppressionV4, NonMaxSuppressionV5
from litejit.ops.tables import Hashtable, HashtableFind, HashtableImport, HashtableSize
from litejit.ops.text import LshProjection, ProjectionType, SkipGram
from litejit.ops.unary import Unary
from litejit.ops.volumes import Conv3D, Conv3DTranspose, Volumetric
from litejit.ops.weighted import Weighted
from litejit.ops.windows import Padding, Window

# An operator joins `OPERATORS` when its module is imported, whether or not it is named above. StableHLO's are
# not, since many share a name with a built-in operator.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
