"""Small hand-written kernels that exercise device.cuh, on the emulator, NVRTC and a card."""

import struct

from bngraph.backends.interface import Source


def kernel(name, body, bounds="256, 2"):
    """Every kernel takes two arrays, barrier counters and a number."""
    return Source(
        name,
        f"""
namespace {name}_parts {{
struct Arguments {{ const float* x; float* y; unsigned* counters; long long n; }};
}}
extern "C" __global__ void __launch_bounds__({bounds}) {name}(const {name}_parts::Arguments args) {{
  using namespace bn;
  using Four = Pack<float, 4>;
  [[maybe_unused]] const float* x = args.x;
  [[maybe_unused]] float* y = args.y;
  [[maybe_unused]] const unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  [[maybe_unused]] float* shared = reinterpret_cast<float*>(shared_memory());
  [[maybe_unused]] Four* slots = reinterpret_cast<Four*>(shared);
  {body}
}}
""",
    )


def launch(
    library, source, x, y, *, blocks=1, threads=64, shared=0, n=0, cooperative=False, counters=None
):
    (loaded,) = library.gpu.load([source])
    words = (library.address(x), library.address(y), counters or library.counters(64, 0), n)
    loaded.launch(blocks, threads, shared, struct.pack("4q", *words), library.stream(), cooperative)


# Each round, a block adds up what all blocks wrote in the round before.
ROUNDS_BODY = """
  float value = load(x + blockIdx.x);
  for (int round = 0; round < args.n; ++round) {
    float* row = y + round * gridDim.x;
    if (t == blockDim.x - 1) store_shared_by_blocks(row + blockIdx.x, value);
    meet(args.counters, gridDim.x, !blockIdx.x);
    float total = 0;
    for (unsigned b = 0; b < gridDim.x; ++b) total += load_shared_by_blocks(row + b);
    value = total / gridDim.x + blockIdx.x;
  }
"""
ROUNDS = kernel("rounds", ROUNDS_BODY)

# Four values a thread are parked, summed over the block, and written back less that sum.
CENTRE_BODY = """
  float* sums = shared + 4 * blockDim.x;
  park(slots + t, reinterpret_cast<const Four*>(x) + i);
  wait_parked();
  Four mine = slots[t];
  float sum = mine.lane[0] + mine.lane[1] + mine.lane[2] + mine.lane[3];
  for (int mask = 16; mask; mask /= 2) sum += shuffle_xor(sum, mask);
  if (t % 32 == 0) sums[t / 32] = sum;
  __syncthreads();
  double total = t % 32 < blockDim.x / 32 ? sums[t % 32] : 0;
  for (int mask = 16; mask; mask /= 2) total += shuffle_xor(total, mask);
  for (float& lane : mine.lane) lane -= total;
  store_streaming(reinterpret_cast<Four*>(y) + i, mine);
"""
CENTRE = kernel("centre", CENTRE_BODY)

NARROW = {
    dtype: kernel(
        f"narrow_{short}", f"store(reinterpret_cast<{short}*>(y) + i, to_{short}(load(x + i)));"
    )
    for dtype, short in (("float16", "half"), ("bfloat16", "bfloat"))
}
WIDEN = {
    dtype: kernel(
        f"widen_{short}", f"store(y + i, widen(load(reinterpret_cast<const {short}*>(x) + i)));"
    )
    for dtype, short in (("float16", "half"), ("bfloat16", "bfloat"))
}

# Moves a pack of each size by each kind of access.
COPY = {
    size: kernel(
        f"copy_{size}",
        f"""
  using P = Pack<{lanes}>;
  const P* from = reinterpret_cast<const P*>(x) + 4 * i;
  P *to = reinterpret_cast<P*>(y) + 4 * i, *slot = reinterpret_cast<P*>(shared) + t;
  park(slot, from + 3);
  store(to, load(from));
  store_shared_by_blocks(to + 1, load_shared_by_blocks(from + 1));
  store_streaming(to + 2, load_last_use(from + 2));
  wait_parked();
  store(to + 3, *slot);
""",
    )
    for size, lanes in {
        1: "bool, 1",
        2: "half, 1",
        4: "unsigned char, 4",
        8: "double, 1",
        16: "bfloat, 8",
    }.items()
}

MATHS = kernel(
    "maths",
    """
  const float v = load(x + i);
  const double w = v;
  const double results[] = {
      sqrt(v), rsqrt(v), exp(v), log(v), tanh(v), erf(v), pow(v, v), fabs(-v), fmax(v, 1.f),
      fmin(v, 1.f), fma(v, v, v), __fdividef(1.f, v), sqrt(w), rsqrt(w), exp(w), log(w), tanh(w),
      erf(w), pow(w, w), fabs(-w), fmax(w, 1.), fmin(w, 1.), fma(w, w, w),
      __int_as_float(0x3f800000) * __umulhi(1u << 31, 2 * t), v * 1e-30f * 1e-10f};
#pragma unroll
  for (int k = 0; k < 25; ++k) store(y + 25 * i + k, float(results[k]));
""",
)

ALL = [ROUNDS, CENTRE, MATHS, *NARROW.values(), *WIDEN.values(), *COPY.values()]
