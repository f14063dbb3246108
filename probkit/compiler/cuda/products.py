"""Matrix products of moderate size, as tiles in shared memory.

cuBLAS is faster, but only the host can call it, which ends a CUDA graph or a chain's kernel.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from probkit.compiler.loops import ir
from probkit.compiler.loops.ir import BufferView, Index, counter
from probkit.core.dtypes import float32, float64
from probkit.core.ops.products import matmul_p

_SIDE = 32  # Of a tile of the result.
# The terms of all tiles, and of one sum, at which tiles are estimated to take the 50 µs or so that
# a call of cuBLAS from Python costs.
_MOST_TERMS, _DEEPEST = 2**28, 4096
_TERMS_A_TRIP = 8  # They take as long as one trip of an elementwise loop.

# A warp has four rows of the tile. Each of its lanes has four columns and a quarter of the terms.
TILE = r"""const int PANEL_ROW = 36;  // Padding spreads a column over the banks.
#define PANELS __shared__ __align__(16) char panels[2 * 256 * PANEL_ROW]

// The places in a panel that a thread fills. Its neighbours read the memory next to its own.
template <int DEPTH, bool ALONG> __device__ inline void place(int i, int& side, int& depth) {
  int n = threadIdx.x + 256 * i;
  side = ALONG ? n / DEPTH : n % 32; depth = ALONG ? n % DEPTH : n / 32;
}
template <class T, int DEPTH, int64 ACROSS, int64 STEP>
__device__ inline void fetch(T* own, const T* x, int sides, int depths) {
#pragma unroll
  for (int i = 0, side, depth; i < DEPTH / 8; ++i) {
    place<DEPTH, STEP == 1>(i, side, depth);
    own[i] = side < sides && depth < depths ? x[side * ACROSS + depth * STEP] : 0;
  }
}
template <class T, int DEPTH, bool ALONG> __device__ inline void share(T* panel, const T* own) {
#pragma unroll
  for (int i = 0, side, depth; i < DEPTH / 8; ++i) {
    place<DEPTH, ALONG>(i, side, depth);
    panel[depth * PANEL_ROW + side] = own[i];
  }
}
// `a`, `b` and `out` point at the tile's corner, from which `rows` and `columns` are left.
template <class T, int K, int64 A0, int64 A1, int64 B0, int64 B1, int64 WIDTH, bool MASKED>
__device__ void tile(const T* a, const T* b, T* out, int rows, int columns, char* panels) {
  const int DEPTH = 256 / sizeof(T);
  struct __align__(16) Four { T at[4]; };
  T *left = (T*)panels, *right = left + DEPTH * PANEL_ROW;
  T sums[4][4] = {}, next_a[DEPTH / 8], next_b[DEPTH / 8];
  int row = threadIdx.x / 32 * 4, column = threadIdx.x % 8 * 4, quarter = threadIdx.x % 32 / 8;
  fetch<T, DEPTH, A0, A1>(next_a, a, rows, K);
  fetch<T, DEPTH, B1, B0>(next_b, b, columns, K);
  for (int done = DEPTH; done < K + DEPTH; done += DEPTH) {
    __syncthreads();
    share<T, DEPTH, A1 == 1>(left, next_a);
    share<T, DEPTH, B0 == 1>(right, next_b);
    __syncthreads();
    fetch<T, DEPTH, A0, A1>(next_a, a + done * A1, rows, K - done);
    fetch<T, DEPTH, B1, B0>(next_b, b + done * B0, columns, K - done);
#pragma unroll
    for (int k = 0; k < DEPTH && k < K; k += 4) {
      Four x = *(Four*)(left + (k + quarter) * PANEL_ROW + row);
      Four y = *(Four*)(right + (k + quarter) * PANEL_ROW + column);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i / 4][i % 4] = fma(x.at[i / 4], y.at[i % 4], sums[i / 4][i % 4]);
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    T sum = sums[i / 4][i % 4];
    sum += __shfl_down_sync(0xffffffffu, sum, 16);
    sum += __shfl_down_sync(0xffffffffu, sum, 8);
    int r = row + i / 4, c = column + i % 4;
    if (quarter || r >= rows || c >= columns) continue;
    if (MASKED && sum != sum) sum = without_zeros(a + r * A0, A1, b + c * B1, B0, K);
    out[r * WIDTH + c] = sum;
  }
}
"""


@dataclass(eq=False)
class Product(ir.External):
    """A product whose tiles each go to a block; or all to one, if it is `confined`."""

    confined: bool = False

    @classmethod
    def of(cls, step: ir.Step) -> Product | None:
        """The step as tiles, if it is a product that suits them."""
        if not isinstance(step, ir.External) or step.primitive is not matmul_p:
            return None
        product = cls(step.primitive, step.params, step.inputs, step.outputs)
        suits = 0 < product.depth <= _DEEPEST and 0 < product.terms <= _MOST_TERMS
        return product if suits and step.outputs[0].dtype in (float32, float64) else None

    @property
    def grid(self) -> tuple[int, ...]:
        """The batch axes, and the numbers of tiles down and across."""
        *batch, rows, columns = self.outputs[0].shape
        return *batch, -(-rows // _SIDE), -(-columns // _SIDE)

    @property
    def depth(self) -> int:
        return self.inputs[0].shape[-1]

    @property
    def terms(self) -> int:
        return math.prod(self.grid) * _SIDE**2 * self.depth

    @property
    def trips(self) -> int:
        """Those of an elementwise loop that would take as long."""
        return self.terms // _TERMS_A_TRIP

    @property
    def blocks(self) -> int:
        return 1 if self.confined else math.prod(self.grid)

    def corners(self) -> tuple[list[tuple[ir.Expr, int]], list[Index]]:
        """Loops over the tiles, and where in the buffers of `a`, `b` and `out` each one starts."""
        loops = [(counter(), length) for length in self.grid]
        *batch, down, across = [Index.of(variable) for variable, _ in loops]
        top, left = (Index().plus([tile], [_SIDE]) for tile in (down, across))
        ends = [top, Index()], [Index(), left], [top, left]

        def corner(view: BufferView, end: list[Index]) -> Index:
            own = batch[len(batch) + 2 - len(view.shape) :]
            return view.at([*[i if n > 1 else Index() for i, n in zip(own, view.shape)], *end])

        return loops, [*map(corner, self.inputs + self.outputs, ends)]

    def call(self, pointers: list[str], down: str, across: str) -> str:
        """The statement for one tile, given its corners and its numbers."""
        (a, b), (out,) = self.inputs, self.outputs
        sizes = [self.depth, *a.strides[-2:], *b.strides[-2:], out.shape[-1]]
        form = [out.dtype, *sizes, int(self.params["masked"] is not None)]
        left = [f"{n} - {_SIDE} * {tile}" for n, tile in zip(out.shape[-2:], (down, across))]
        return f"tile<{', '.join(map(str, form))}>({', '.join([*pointers, *left])}, panels);"
