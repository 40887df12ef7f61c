// One pass of a block over its tile. This owns the movement of data; `Sweep` has the arithmetic.
//
// A thread's first `keep` vectors wait in shared memory from one sweep to the next. The rest
// stream from memory, backwards in every other sweep, so that the latest are still in L2.
#ifndef BN_SWEEP_CUH
#define BN_SWEEP_CUH

// A kernel that spills registers is compiled again with 1, and then with 2.
#ifndef BN_THRIFT
#define BN_THRIFT 0
#endif

namespace bn {

template <int VECTORS, int HALVINGS>
constexpr int HALVED = VECTORS >> HALVINGS ? VECTORS >> HALVINGS : 1;
template <class Parking>
constexpr int GROUP_OF = HALVED<Parking::GROUP, BN_THRIFT / 2>;

// A thread's sums down the columns, for one of its steps. They last from tile to tile.
template <class Form>
struct ColumnSums {
  typename Form::Real of[Form::COLUMN_SUMS ? Form::COLUMN_SUMS : 1][Form::VECTOR / Form::LANES];
};

// Parked vectors arrive in groups of Parking::GROUP, and the first sweep adds up each as it lands.
// A wait must name a constant number of groups, so empty ones keep that many behind the one needed.
constexpr int GROUPS_BEHIND = 3;

template <int GROUP>
BN_INLINE void close_last_groups(int kept) {
  close_group();
#pragma unroll
  for (int groups = 1; groups <= GROUPS_BEHIND; ++groups)
    if (kept < groups * GROUP) close_group();
}

BN_INLINE void await_next_group() {
  wait_groups_but<GROUPS_BEHIND>();
  close_group();
}

// Starts the copies of `count` steps, which is at most N.
template <class Parking, int N, class Arguments, class Form>
BN_INLINE void park_steps(const Arguments& args, const Tile<Form>& tile, typename Form::Index slab,
                          int first, int count, int buffer = 0) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i < count)
      Parking::park(args, locate(args, tile.place(slab, first + i)),
                    tile.parked(buffer + first + i));
}

template <class Parking, class Arguments, class Form>
BN_INLINE void park_tile(const Arguments& args, const Tile<Form>& tile, typename Form::Index slab,
                         int buffer = 0) {
  constexpr int GROUP = GROUP_OF<Parking>;
  const int kept = Form::HELD ? tile.steps(slab) : min(int(tile.tiling.keep), tile.steps(slab));
  if constexpr (Form::COLUMN_STEPS > 0) {
    constexpr int ALL = Form::COLUMN_STEPS;
    if (kept > 0) park_steps<Parking, ALL>(args, tile, slab, 0, Form::HELD ? ALL : kept, buffer);
  } else {
    int step = 0;
#pragma unroll 1
    for (; step + GROUP <= kept; step += GROUP) {
      park_steps<Parking, GROUP>(args, tile, slab, opaque(step), GROUP);
      close_group();
    }
    park_steps<Parking, GROUP - 1>(args, tile, slab, step, kept - step);
    close_last_groups<GROUP>(kept);
  }
}

// With column sums, this comes before all that a tile waits for. Its own copies are then the
// last group but one.
template <class Parking, class Arguments, class Form>
BN_INLINE void fetch_ahead(const Arguments& args, const Tile<Form>& tile) {
  close_group();
  if (tile.two_buffers()) park_tile<Parking>(args, tile, tile.next_slab(), tile.next_buffer());
  close_group();
}

template <class Sweep, class Parking, class Form, class Arguments>
struct Sweeper {
  using Totals = typename Sweep::Totals;
  static constexpr int BATCH = HALVED<Sweep::BATCH, BN_THRIFT>, GROUP = GROUP_OF<Parking>;
  static constexpr int LANES = Form::LANES;
  // A run of a few vectors is summed afresh and then merged. That keeps a pivot that is an outlier
  // from spoiling more than 16 elements, and shortens the chain of additions.
  static constexpr bool AFRESH = Totals::FIELDS && (Sweep::PIVOTS || !Form::COLUMNS);
  static constexpr int RUN = 16 * LANES / Form::VECTOR;
  // Where each lane has totals of its own, a run takes several batches.
  static constexpr bool LONG_RUNS = AFRESH && LANES > 1;

  const Arguments& args;
  const Tile<Form>& tile;
  Totals (&totals)[LANES];
  ColumnSums<Form>* sums;
  typename Sweep::Coefficients cells[LANES];
  Totals fresh[LANES];
  // In vectors.
  int in_fresh = 0, in_totals = 0;

  BN_INLINE void run() {
    const int steps = tile.steps(tile.slab);
    if constexpr (Sweep::COEFFICIENTS && !Form::ROWS) read_coefficients(steps);
    restart();
    const auto next = tile.next_slab();
    const bool refills =
        Sweep::LAST && Parking::USED && !tile.two_buffers() && tile.steps(next) > 0;
    if constexpr (Form::COLUMN_STEPS > 0) {
      if (Parking::USED && Sweep::LEVEL == 0) wait_groups_but<1>();
#pragma unroll
      for (int step = 0; step < Form::COLUMN_STEPS; step += BATCH)
        if (step < steps) batch<BATCH>(step, 1, steps - step, Parking::USED, refills);
    } else {
      const int kept = Parking::USED ? min(int(tile.tiling.keep), steps) : 0;
      // The streamed vectors go first, which gives the parked ones time to arrive.
#pragma unroll 1
      for (int on_chip = 0; on_chip <= Parking::USED; ++on_chip) {
        const int direction = Sweep::LEVEL % 2 && !on_chip ? -1 : 1;
        int first = direction > 0 ? kept : steps - 1, left = steps - kept;
        if (on_chip) {
          first = whole_groups(kept, refills);
          left = kept - first;
          if (Sweep::LEVEL == 0) wait_parked();
        } else if (!BN_THRIFT) {
#pragma unroll 1
          for (; left >= BATCH; left -= BATCH, first += BATCH * direction)
            batch<BATCH>(opaque(first), direction, BATCH, false, false);
        }
#pragma unroll 1
        for (; left > 0; left -= BATCH, first += BATCH * direction)
          batch<BATCH>(opaque(first), direction, left, on_chip, on_chip && refills);
      }
      if (refills) close_last_groups<GROUP>(kept);
    }
    if (LONG_RUNS && in_fresh) merge_run(in_fresh);
  }

  // These need no tests. Returns the step after them.
  BN_INLINE int whole_groups(int kept, bool refills) {
    int step = 0;
#pragma unroll 1
    for (; step + GROUP <= kept; step += GROUP) {
      if (Sweep::LEVEL == 0) await_next_group();
      batch<GROUP>(opaque(step), 1, GROUP, true, refills);
      if (refills) close_group();
    }
    return step;
  }

  BN_INLINE auto place(int step) const { return locate(args, tile.place(tile.slab, step)); }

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
    in_fresh = 0;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) fresh[lane] = Sweep::empty();
  }

  BN_INLINE void merge_run(int vectors) {
    const bool is_first = LONG_RUNS && in_totals == 0;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      Sweep::set_count(fresh[lane], vectors * (Form::VECTOR / LANES));
      if (LONG_RUNS) Sweep::set_count(totals[lane], in_totals);
    }
    if (is_first) {
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) totals[lane] = fresh[lane];
    } else {
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane)
        totals[lane] = Sweep::merged(totals[lane], fresh[lane]);
    }
    in_totals += vectors;
    restart();
  }

  // Takes N steps, or the `left` that remain. All its loads are issued before the first is used.
  // Each slot takes the next tile's vector as soon as it is free, so that reads overlap writes.
  template <int N>
  BN_INLINE void batch(int first, int direction, int left, bool on_chip, bool refills) {
    // Zeroed, because ptxas keeps a register that may stay unset alive through the whole kernel.
    typename Sweep::Inputs inputs[N] = {};
    if (on_chip) load<true>(inputs, first, direction, left);
    else load<false>(inputs, first, direction, left);
    compute<0>(inputs, first, direction, left, on_chip);
    if (refills)
      park_steps<Parking, N>(args, tile, tile.next_slab(), first, left);
    if (LONG_RUNS && (in_fresh += min(left, N)) + Sweep::BATCH > RUN) merge_run(in_fresh);
  }

  // A recursion, because NVRTC declines to unroll a large loop and then keeps `inputs` in memory.
  template <int I, int N>
  BN_INLINE void compute(const typename Sweep::Inputs (&inputs)[N], int first, int direction,
                         int left, bool on_chip) {
    constexpr int FEW = RUN < N ? RUN : N;
    constexpr bool STARTS = I % FEW == 0, ENDS = (I + 1) % FEW == 0;
    if (STARTS && I > 0 && I >= left) return;
    const int step = first + I * direction;
    if (STARTS || I < left)
      Sweep::compute(args, place(step), inputs[I], cells, AFRESH ? fresh : totals,
                     STARTS && in_fresh == 0, on_chip, sums[Form::COLUMN_STEPS ? step : 0]);
    if (AFRESH && !LONG_RUNS && ENDS) merge_run(min(left - (I + 1 - FEW), FEW));
    if constexpr (I + 1 < N) compute<I + 1>(inputs, first, direction, left, on_chip);
  }

  template <bool ON_CHIP, int N>
  BN_INLINE void load(typename Sweep::Inputs (&inputs)[N], int first, int direction,
                      int left) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int step = first + i * direction;
      if (i == 0 || i < left)
        inputs[i].load(args, place(step), tile.parked(tile.buffer + step), ON_CHIP);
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

// The same for `ROWS`, where it returns the row's totals.
template <class Sweep, class Parking, class Form, class Arguments>
BN_INLINE auto sweep_row(const Arguments& args, Tile<Form>& tile, ColumnSums<Form>* sums,
                         const typename Sweep::Coefficients& cell) {
  typename Sweep::Totals totals[1] = {Sweep::empty()};
  Sweeper<Sweep, Parking, Form, Arguments>{args, tile, totals, sums, {cell}}.run();
  if constexpr (Sweep::Totals::FIELDS > 0) fold_row<Sweep>(tile, totals[0]);
  return totals[0];
}

// What is the same for all of a block's rows, such as a scale, stays if there are registers for it.
template <class Row, class Arguments, class Form>
BN_INLINE void hold_steady(const Arguments& args, const Tile<Form>& tile,
                           Row (&row)[Form::COLUMN_STEPS]) {
#pragma unroll
  for (int step = 0; step < Form::COLUMN_STEPS; ++step)
    row[step].load_steady(args, tile.place(tile.slab, step));
}

// A `HELD` row is loaded once, and each thread has exactly COLUMN_STEPS of its vectors. With no
// test between its sweeps, the compiler keeps what they share in registers.
template <class Row, class Arguments, class Form>
BN_INLINE void hold(const Arguments& args, const Tile<Form>& tile, Row (&row)[Form::COLUMN_STEPS]) {
  if (BN_THRIFT) hold_steady(args, tile, row);
  wait_groups_but<1>();
#pragma unroll
  for (int step = 0; step < Form::COLUMN_STEPS; ++step)
    row[step].load(args, tile.place(tile.slab, step), tile.parked(tile.buffer + step), true);
}

template <class Sweep, class Row, class Form, class Arguments>
BN_INLINE auto sweep_held(const Arguments& args, Tile<Form>& tile, ColumnSums<Form>* sums,
                          const typename Sweep::Coefficients& cell,
                          const Row (&row)[Form::COLUMN_STEPS]) {
  auto total = Sweep::empty();
#pragma unroll
  for (int step = 0; step < Form::COLUMN_STEPS; ++step)
    Sweep::compute(args, tile.place(tile.slab, step), row[step], &cell, &total, false, true,
                   sums[step]);
  if constexpr (Sweep::Totals::FIELDS > 0) fold_row<Sweep>(tile, total);
  return total;
}

}  // namespace bn

#endif  // BN_SWEEP_CUH
