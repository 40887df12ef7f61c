// Merges totals: threads into a block, blocks into a slab, and cells into their neighbourhood.
// The order depends on the tiling alone, so results repeat bit for bit.
#ifndef BN_FOLD_CUH
#define BN_FOLD_CUH

namespace bn {

constexpr unsigned WARP = 32;
constexpr unsigned COUNTER_STRIDE = 32;  // words, so that each barrier has a cache line to itself
// Past this many bytes for each thread, a second barrier is cheaper than that every block reads
// all of its slab's partials. Estimated from L2's bandwidth, and not measured.
constexpr unsigned MOST_GATHERED = 256;

template <class Real, int N>
struct Totals {
  static constexpr int FIELDS = N, PADDED = N <= 2 ? (N ? N : 1) : (N + 3) / 4 * 4;
  static constexpr int PER_PIECE = PADDED * sizeof(Real) < 16 ? PADDED : 16 / sizeof(Real);
  static constexpr int PIECES = PADDED / PER_PIECE;

  Pack<Real, PER_PIECE> pieces[PIECES];

  BN_INLINE Real& operator[](int i) { return pieces[i / PER_PIECE].lane[i % PER_PIECE]; }
  BN_INLINE Real operator[](int i) const { return pieces[i / PER_PIECE].lane[i % PER_PIECE]; }

  BN_INLINE void send(Totals* to) const {
#pragma unroll
    for (int i = 0; i < PIECES; ++i) store_shared_by_blocks(to->pieces + i, pieces[i]);
  }

  static BN_INLINE Totals received(const Totals* from) {
    Totals totals;
#pragma unroll
    for (int i = 0; i < PIECES; ++i) totals.pieces[i] = load_shared_by_blocks(from->pieces + i);
    return totals;
  }
};

// Merges the threads of a warp whose lanes differ only in the bits from `low` up to `high`.
template <class Sweep, int UNROLLED = 1, class Totals>
BN_INLINE void merge_in_warp(Totals& total, unsigned low, unsigned high) {
#pragma unroll UNROLLED
  for (unsigned mask = low; mask < high; mask *= 2) {
    Totals other = total;
#pragma unroll
    for (int i = 0; i < Totals::FIELDS; ++i) other[i] = shuffle_xor(other[i], mask);
    total = Sweep::merged(total, other);
  }
}

// The same for each of a vector's lanes, from the bit `mask` up. At each step a pair of threads
// splits its lanes, so that neither repeats the other's merges. `deliver` gets each lane once.
template <class Sweep, class Totals, int N, class Deliver>
BN_INLINE void merge_lanes_in_warp(Totals (&totals)[N], unsigned mask, unsigned first_lane,
                                   Deliver deliver) {
  if constexpr (N == 1) {
    merge_in_warp<Sweep>(totals[0], mask, WARP);
    if (threadIdx.x % WARP < mask) deliver(first_lane, totals[0]);
  } else if (mask >= WARP) {
#pragma unroll
    for (int lane = 0; lane < N; ++lane) deliver(first_lane + lane, totals[lane]);
  } else {
    const bool upper = threadIdx.x & mask;
    Totals kept[N / 2] = {};
#pragma unroll
    for (int lane = 0; lane < N / 2; ++lane) {
      Totals other = {};
#pragma unroll
      for (int i = 0; i < Totals::FIELDS; ++i) {
        const auto low = totals[lane][i], high = totals[N / 2 + lane][i];
        kept[lane][i] = upper ? high : low;
        other[i] = shuffle_xor(upper ? low : high, mask);
      }
      kept[lane] = Sweep::merged(kept[lane], other);
    }
    merge_lanes_in_warp<Sweep>(kept, 2 * mask, first_lane + upper * (N / 2), deliver);
  }
}

template <class Totals>
constexpr int IN_FLIGHT_OF = sizeof(Totals) > 32 ? 1 : sizeof(Totals) > 16 ? 2 : 4;

// Merges every `stride`-th entry from `first` on, with several loads in flight.
template <class Sweep, int IN_FLIGHT, class Entry>
BN_INLINE auto merged_entries(unsigned first, unsigned stride, unsigned count, Entry entry) {
  typename Sweep::Totals total = Sweep::empty();
#pragma unroll 1
  for (; first < count; first += IN_FLIGHT * stride) {
    // Every entry is loaded: one that might stay unset would be kept alive across the sweeps.
    typename Sweep::Totals entries[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) entries[i] = entry(min(first + i * stride, count - 1));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (first + i * stride < count) total = Sweep::merged(total, entries[i]);
  }
  return total;
}

// A team of threads merges `count` entries for each cell, and its leader delivers the result.
template <class Sweep, int IN_FLIGHT, class Tile, class Entry, class Deliver>
BN_INLINE void gather(const Tile& tile, unsigned count, Entry entry, Deliver deliver) {
  using Totals = typename Sweep::Totals;
  unsigned bits = tile.tiling.team_bits;
  if (threadIdx.x / WARP * WARP >> bits >= unsigned(tile.tiling.slab_cells)) return;
  while (1u << bits >= 2 * count) --bits;
  const unsigned team = 1u << bits, cell = threadIdx.x >> bits, member = threadIdx.x & (team - 1);
  const bool present = tile.has_cell(cell);
  Totals total = merged_entries<Sweep, IN_FLIGHT>(
      member, team, present ? count : 0, [&](unsigned i) { return entry(cell, i); });
  merge_in_warp<Sweep>(total, 1, team);
  if (present && member == 0) deliver(cell, total);
}

// Leaves each cell's totals in shared memory; or, if blocks share the slab, among the partials.
template <class Sweep, class Form, class Totals>
BN_INLINE void fold_block(const Tile<Form>& tile, Totals (&own)[Form::LANES], Totals* partials) {
  const Tiling& tiling = tile.tiling;
  const unsigned slots = tiling.slots, rows = tiling.rows, parts = tiling.parts;
  const unsigned width = tile.width(), lane_stride = unsigned(tiling.folded_rows) * slots + 1;
  const auto deliver = [&](unsigned cell, const Totals& total) {
    if (parts == 1) tile.template totals<Sweep>(cell) = total;
    else total.send(partials + u64(tile.first_cell(tile.slab) + cell) * parts + tile.part);
  };

  Totals* scratch = tile.template shared<Totals>(0);
  if constexpr (Form::COLUMNS) {
    const bool shuffles = slots <= WARP && (slots & (slots - 1)) == 0;
    const unsigned entry = shuffles ? threadIdx.x / WARP * slots + tile.slot : threadIdx.x;
    merge_lanes_in_warp<Sweep>(own, shuffles ? slots : WARP, 0, [&](unsigned lane, Totals total) {
      if (shuffles || entry < slots * rows) scratch[lane * lane_stride + entry] = total;
    });
  } else {
    const unsigned row = threadIdx.x & (rows - 1);
    if (rows <= WARP) {
      merge_in_warp<Sweep>(own[0], 1, rows);
      if (row == 0 && tile.has_cell(tile.slot)) deliver(tile.slot, own[0]);
      return;
    }
    merge_in_warp<Sweep, 5>(own[0], 1, WARP);
    if (threadIdx.x < slots * rows && row % WARP == 0)
      scratch[row / WARP * slots + tile.slot] = own[0];
  }
  __syncthreads();
  const auto at = [&](unsigned row, unsigned column) -> Totals& {
    return scratch[column % Form::LANES * lane_stride + row * slots + column / Form::LANES];
  };
  unsigned rows_left = tiling.folded_rows;
  if (Form::COLUMNS && width > WARP && rows_left > 1) {
    // Wide cells are few, and so are their teams. The whole block merges the rows first.
#pragma unroll 1
    for (unsigned column = threadIdx.x; column < slots * Form::LANES; column += blockDim.x)
      at(0, column) =
          merged_entries<Sweep, 1>(0, 1, rows_left, [&](unsigned row) { return at(row, column); });
    rows_left = 1;
    __syncthreads();
  }
  const auto from_scratch = [&](unsigned cell, unsigned i) {
    const unsigned row = Form::COLUMNS ? tiling.by_width.into(i) : i;
    return at(row, tile.column_of(cell, i - row * width));
  };
  gather<Sweep, 1>(tile, rows_left * width, from_scratch, deliver);
}

// Gives every thread of a row the same totals, with one barrier or none. The halves of the scratch
// space take turns, so a thread may write again while others still read.
template <class Sweep, class Form, class Totals>
BN_INLINE void fold_row(Tile<Form>& tile, Totals& total) {
  const unsigned rows = tile.tiling.rows, warps = rows / WARP;
  if (rows <= WARP) return merge_in_warp<Sweep>(total, 1, rows);
  merge_in_warp<Sweep, 5>(total, 1, WARP);
  tile.second_half = !tile.second_half;
  Totals* scratch = tile.template shared<Totals>(tile.second_half * (tile.tiling.totals / 32 * 16));
  if (threadIdx.x % WARP == 0) scratch[threadIdx.x / WARP] = total;
  __syncthreads();
  total = scratch[tile.slot * warps + (threadIdx.x & (warps - 1))];
#pragma unroll
  for (unsigned mask = 1; mask < WARP / 2; mask *= 2) {
    merge_in_warp<Sweep>(total, mask, 2 * mask);
    if (warps == 2 * mask) break;
  }
}

// Leaves each cell's totals in shared memory, from the partials of the blocks that shared it.
template <class Sweep, class Form, class Totals>
BN_INLINE void fold_partials(const Tile<Form>& tile, const Totals* partials) {
  const unsigned sharers = tile.tiling.sharers;
  const Totals* of_slab = partials + u64(tile.first_cell(tile.slab)) * sharers;
  gather<Sweep, IN_FLIGHT_OF<Totals> * (Form::COLUMNS ? 2 : 1)>(
      tile, sharers,
      [&](unsigned cell, unsigned i) { return Totals::received(of_slab + cell * sharers + i); },
      [&](unsigned cell, const Totals& total) { tile.template totals<Sweep>(cell) = total; });
}

// Deals the slab's cells out to the warps of all its blocks. Each merges a cell's partials into
// the first of them, which no other warp reads before the next barrier.
template <class Sweep, class Tile, class Totals>
BN_INLINE void condense(const Tile& tile, Totals* of_slab) {
  const unsigned parts = tile.tiling.parts, lane = threadIdx.x % WARP;
#pragma unroll 1
  for (unsigned cell = threadIdx.x / WARP * parts + tile.part; tile.has_cell(cell);
       cell += blockDim.x / WARP * parts) {
    Totals* own = of_slab + cell * parts;
    Totals total = merged_entries<Sweep, IN_FLIGHT_OF<Totals>>(
        lane, WARP, parts, [&](unsigned i) { return Totals::received(own + i); });
    merge_in_warp<Sweep>(total, 1, WARP);
    if (lane == 0) total.send(own);
  }
}

// Only a cooperative launch has several parts here, so all the blocks that meet are resident.
template <class Sweep, class Form, class Totals>
BN_INLINE void exchange(const Tile<Form>& tile, Totals* partials, unsigned* counters) {
  const unsigned parts = tile.tiling.parts, cells = tile.tiling.slab_cells;
  if (parts == 1) return;
  unsigned* counter = counters + tile.team() * COUNTER_STRIDE;
  meet(counter, parts, tile.part == 0);
  if (Form::COLUMNS && parts * cells * unsigned(sizeof(Totals)) > MOST_GATHERED * blockDim.x) {
    Totals* of_slab = partials + u64(tile.first_cell(tile.slab)) * parts;
    condense<Sweep>(tile, of_slab);
    meet(counter, parts, tile.part == 0);
    if (tile.owns_cell())
      tile.template totals<Sweep>(threadIdx.x) = Totals::received(of_slab + threadIdx.x * parts);
  } else {
    fold_partials<Sweep>(tile, partials);
  }
}

// The place of a cell's term in a small reduction over neighbouring cells.
template <class Tile>
BN_INLINE double& term(const Tile& tile, unsigned which, unsigned cell) {
  const Tiling& tiling = tile.tiling;
  return tile.template shared<double>(tiling.terms)[which * unsigned(tiling.slab_cells) + cell];
}

template <bool MAXIMUM, class Tile>
BN_INLINE double over_neighbours(const Tile& tile, unsigned which) {
  const unsigned nested = tile.tiling.nested;
  const double* terms = &term(tile, which, threadIdx.x / nested * nested);
  double total = terms[0];
#pragma unroll 4
  for (unsigned i = 1; i < nested; ++i)
    total = MAXIMUM ? maximum(total, terms[i]) : total + terms[i];
  return total;
}

// Adds up the block's rows of one sum down the columns, and stores that share of it.
template <class Form, class Real, class Sums>
BN_INLINE void store_share(const Tile<Form>& tile, const Sums* sums, int which, Real* shares) {
  constexpr int ALONG = Tile<Form>::ALONG;
  const unsigned slots = tile.tiling.slots, span = unsigned(tile.tiling.rows) * ALONG;
  const unsigned columns = unsigned(tile.tiling.walk) * ALONG;
  Real* scratch = tile.template shared<Real>(0);
#pragma unroll
  for (int step = 0; step < Form::COLUMN_STEPS; ++step) {
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < ALONG; ++lane)
      scratch[threadIdx.x * ALONG + lane] = sums[step].of[which][lane];
    __syncthreads();
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < span && step * span + at < columns; at += blockDim.x) {
      Real total = 0;
#pragma unroll 4
      for (unsigned slot = 0; slot < slots; ++slot)
        total += scratch[Form::COLUMNS ? at * slots + slot : slot * span + at];
      store(shares + u64(blockIdx.x) * columns + step * span + at, total);
    }
  }
}

}  // namespace bn

#endif  // BN_FOLD_CUH
