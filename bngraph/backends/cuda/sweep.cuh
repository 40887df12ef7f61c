// One pass of a block over its tile. This owns the movement of data; `Sweep` has the arithmetic.
//
// A thread's first `keep` vectors wait in shared memory from one sweep to the next. The rest
// stream from memory, backwards in every other sweep, so that the latest are still in L2.
#ifndef BN_SWEEP_CUH
#define BN_SWEEP_CUH

namespace bn {

// A thread's sums down the columns, for one of its steps. They last from tile to tile.
template <class Form>
struct ColumnSums {
  typename Form::Real of[Form::COLUMN_SUMS ? Form::COLUMN_SUMS : 1][Form::VECTOR];
};

// Pieces under 16 bytes pass through registers, so unrolling keeps several of them in flight.
template <class Parking, class Arguments, class Form>
BN_INLINE void park_tile(const Arguments& args, const Tile<Form>& tile, typename Form::Index slab,
                         int buffer = 0) {
  constexpr int UNROLLED = Form::COLUMN_STEPS ? 1 : Parking::NARROW ? 8 : 2;
  const int kept = min(int(tile.tiling.keep), tile.steps(slab));
#pragma unroll UNROLLED
  for (int step = 0; step < kept; ++step)
    Parking::park(args, locate(args, tile.place(slab, step)), tile.parked(buffer + step));
}

template <class Sweep, class Parking, class Form, class Arguments>
struct Sweeper {
  using Totals = typename Sweep::Totals;
  static constexpr int BATCH = Sweep::BATCH, LANES = Form::LANES;
  // A few vectors are summed afresh and then merged. That keeps a pivot that is an outlier from
  // spoiling more than 16 elements, and shortens the chain of additions.
  static constexpr bool AFRESH = Totals::FIELDS && (Sweep::PIVOTS || !Form::COLUMNS);
  static constexpr int FEW = 16 * LANES / Form::VECTOR < BATCH ? 16 * LANES / Form::VECTOR : BATCH;
  // Where each lane has totals of its own, its 16 elements take several batches.
  static constexpr int RUN = AFRESH && LANES > 1 && 16 * LANES / Form::VECTOR > BATCH ? 16 : BATCH;

  const Arguments& args;
  const Tile<Form>& tile;
  Totals (&totals)[LANES];
  ColumnSums<Form>* sums;
  typename Sweep::Coefficients cells[LANES];
  Totals fresh[LANES];

  BN_INLINE void run() {
    const int steps = tile.steps(tile.slab);
    if constexpr (Sweep::COEFFICIENTS) read_coefficients(steps);
    if constexpr (Form::COLUMN_STEPS > 0) {
      if (Parking::USED && Sweep::LEVEL == 0) {
        wait_parked();
        if (tile.two_buffers())
          park_tile<Parking>(args, tile, tile.slab + tile.slab_stride, tile.next_buffer());
      }
#pragma unroll
      for (int step = 0; step < Form::COLUMN_STEPS; step += BATCH)
        if (step < steps) batch(step, 1, step, steps - step, Parking::USED);
    } else {
      const int kept = Parking::USED ? min(int(tile.tiling.keep), steps) : 0;
      // The streamed vectors go first, which gives the parked ones time to arrive.
#pragma unroll 1
      for (int on_chip = 0; on_chip <= Parking::USED; ++on_chip) {
        if (on_chip && Sweep::LEVEL == 0) wait_parked();
        const int low = on_chip ? 0 : kept, high = on_chip ? kept : steps;
        if (RUN > BATCH) restart();
#pragma unroll 1
        for (int done = 0; done < high - low; done += BATCH) {
          if (Sweep::LEVEL % 2) batch(high - 1 - done, -1, done, high - low - done, on_chip);
          else batch(low + done, 1, done, high - low - done, on_chip);
        }
      }
    }
  }

  BN_INLINE auto place(typename Form::Index slab, int step) const {
    return locate(args, tile.place(slab, step));
  }

  BN_INLINE void read_coefficients(int steps) {
    __syncthreads();
    if (steps > 0) {
#pragma unroll
      for (unsigned lane = 0; lane < LANES; ++lane)
        cells[lane] = tile.template coefficients<Sweep>(tile.cell_of(tile.slot * LANES + lane));
    }
    // With no fold to follow, nothing else keeps the next tile's coefficients from coming early.
    if (!Totals::FIELDS) __syncthreads();
  }

  BN_INLINE void restart() {
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) fresh[lane] = AFRESH ? Sweep::empty() : totals[lane];
  }

  // All of a batch's loads are issued before the first is used.
  BN_INLINE void batch(int first, int direction, int done, int left, bool on_chip) {
    // Zeroed, because ptxas keeps a register that may stay unset alive through the whole kernel.
    typename Sweep::Inputs inputs[BATCH] = {};
    if (on_chip) load<true>(inputs, first, direction, left);
    else load<false>(inputs, first, direction, left);
    compute<0>(inputs, first, direction, done, left);
    if (Sweep::LAST && on_chip && !tile.two_buffers()) refill(first, direction, left);
  }

  // A recursion, because NVRTC declines to unroll a large loop and then keeps `inputs` in memory.
  template <int I>
  BN_INLINE void compute(const typename Sweep::Inputs (&inputs)[BATCH], int first, int direction,
                         int done, int left) {
    constexpr bool STARTS = I % FEW == 0, ENDS = (I + 1) % FEW == 0;
    if (STARTS && I > 0 && I >= left) return;
    if (STARTS && RUN == BATCH) restart();
    const int step = first + I * direction;
    if (STARTS || I < left)
      Sweep::compute(args, place(tile.slab, step), inputs[I], cells, fresh,
                     STARTS && (RUN == BATCH || done % RUN == 0),
                     sums[Form::COLUMN_STEPS ? step : 0]);
    if (ENDS && (RUN == BATCH || left <= BATCH || (done + BATCH) % RUN == 0)) {
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane)
        totals[lane] = AFRESH ? Sweep::merged(totals[lane], fresh[lane]) : fresh[lane];
      if (RUN > BATCH) restart();
    }
    if constexpr (I + 1 < BATCH) compute<I + 1>(inputs, first, direction, done, left);
  }

  template <bool ON_CHIP>
  BN_INLINE void load(typename Sweep::Inputs* inputs, int first, int direction, int left) const {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int step = first + i * direction;
      if (i == 0 || i < left)
        inputs[i].load(args, place(tile.slab, step), tile.parked(tile.buffer + step), ON_CHIP);
    }
  }

  // Each slot takes the next tile's vector as soon as it is free, so that reads overlap writes.
  BN_INLINE void refill(int first, int direction, int left) const {
    const auto next = tile.slab + tile.slab_stride;
    if (tile.steps(next) == 0) return;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int step = first + i * direction;
      if (i == 0 || i < left) Parking::park(args, place(next, step), tile.parked(step));
    }
  }
};

// Sweeps the tile, and folds the threads' totals if the sweep has any.
template <class Sweep, class Parking, class Form, class Arguments>
BN_INLINE void sweep(const Arguments& args, const Tile<Form>& tile, ColumnSums<Form>* sums,
                     typename Sweep::Totals* partials = nullptr) {
  typename Sweep::Totals totals[Form::LANES];
#pragma unroll
  for (int lane = 0; lane < Form::LANES; ++lane) totals[lane] = Sweep::empty();
  Sweeper<Sweep, Parking, Form, Arguments>{args, tile, totals, sums}.run();
  if constexpr (Sweep::Totals::FIELDS > 0) fold_block<Sweep>(tile, totals, partials);
}

}  // namespace bn

#endif  // BN_SWEEP_CUH
