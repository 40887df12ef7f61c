// Which cells and vectors a block and each of its threads take. All sizes come at run time.
#ifndef BN_TILE_CUH
#define BN_TILE_CUH

namespace bn {

// Division by a multiply and a shift, for dividends whose top bit is clear.
struct Divisor {
  u64 magic, shift;

  BN_INLINE unsigned into(unsigned n) const {
    return (__umulhi(n, unsigned(magic)) + n) >> unsigned(shift);
  }
};

// A divisor from 2 up has a multiplier that fits a word, which saves the addition.
struct LargeDivisor {
  u64 magic, shift;

  BN_INLINE unsigned into(unsigned n) const {
    return __umulhi(n, unsigned(magic)) >> unsigned(shift);
  }
  BN_INLINE u64 into(u64 n) const { return __umul64hi(n, magic) >> unsigned(shift); }
};

struct Tiling {
  u64 cells, width, walk, nested;
  u64 slabs, slab_cells, slots, rows;
  // `parts` blocks of this launch share a slab. A merge gathers the totals of `sharers` blocks.
  u64 parts, sharers, steps, keep;
  // With two buffers, a tile's vectors arrive while the tile before it is at work.
  u64 buffers, parked_threads, parked_step_bytes;
  u64 folded_rows, team_bits;
  // Byte offsets into shared memory, whose start is scratch space.
  u64 totals, totals_stride, coefficients, terms, parked;
  // A block keeps to one band of slabs, whose column sums are apart from those of other bands.
  u64 slab_stride, band_slabs;
  Divisor by_width, by_parts, by_slots, by_rows, by_slab_stride;
};

// Counts elements along the threads' two directions. A vector's lanes lie along one of them.
template <class Form>
struct Place {
  typename Form::Index fixed, walked;

  BN_INLINE Place operator+(int lane) const {
    return Form::COLUMNS ? Place{fixed + lane, walked} : Place{fixed, walked + lane};
  }
  BN_INLINE bool whole() const { return true; }
  BN_INLINE bool has(int) const { return true; }
};

// An aligned vector over a run of `length` elements, which `walked` counts. It starts `within`
// elements into the run, perhaps before it, and `lanes` has a bit for each lane that is inside.
template <class Form>
struct RaggedPlace {
  static constexpr int VECTOR = Form::VECTOR;
  typename Form::Index fixed, walked;
  typename Form::Offset within = 0, length = 1;
  unsigned lanes = 0;

  // The run's vector of that number, if the run starts at offset `start`. A run that needs fewer
  // than the others repeats its last, with no lane inside.
  BN_INLINE RaggedPlace vector(typename Form::Offset number, typename Form::Offset start) const {
    const auto first = number * VECTOR - (start & (VECTOR - 1));
    if (first >= length) return {fixed, walked, first - VECTOR, length, 0};
    const int before = first < 0 ? -first : 0;
    const int inside = length - first < VECTOR ? length - first : VECTOR;
    return {fixed, walked, first, length, ((1u << inside) - 1) >> before << before};
  }

  // A lane outside the run stands for the nearest one inside.
  BN_INLINE RaggedPlace operator+(int lane) const {
    const auto at = within + lane;
    return {fixed, walked, at < 0 ? 0 : at < length ? at : length - 1};
  }
  BN_INLINE bool whole() const { return lanes == (1u << VECTOR) - 1; }
  BN_INLINE bool has(int lane) const { return lanes >> lane & 1; }
};

// A block takes the same part of one slab after another. The first `slab_cells` threads each own
// a cell as well, and do all the arithmetic that is the same for its elements. In `ROWS`, all
// threads of a row own it, and keep its totals and coefficients in registers.
template <class Form>
struct Tile {
  using Index = typename Form::Index;
  static constexpr unsigned ACROSS = Form::COLUMNS ? Form::VECTOR : 1;
  static constexpr unsigned ALONG = Form::VECTOR / ACROSS;

  const Tiling& tiling;
  unsigned slot, part;
  Index slab, first_walked;
  Index band_end = 0;
  int own_steps;
  // The first step of the buffer that this tile's vectors are parked in.
  int buffer = 0;
  // The half of the scratch space that a row's next totals go through.
  bool second_half = false;

  BN_INLINE explicit Tile(const Tiling& tiling) : tiling(tiling) {
    const unsigned slots = tiling.slots, rows = tiling.rows, parts = tiling.parts;
    const unsigned outer = (Form::COLUMNS ? tiling.by_slots : tiling.by_rows).into(threadIdx.x);
    const unsigned inner = threadIdx.x - outer * (Form::COLUMNS ? slots : rows);
    const unsigned row = Form::COLUMNS ? outer : inner;
    slot = Form::COLUMNS ? inner : outer;
    slab = team();
    part = blockIdx.x - team() * parts;
    if constexpr (Form::COLUMN_SUMS > 0) {
      const unsigned band = tiling.by_slab_stride.into(blockIdx.x);
      slab = band * Index(tiling.band_slabs) + (blockIdx.x - band * unsigned(tiling.slab_stride));
      band_end = (band + 1) * Index(tiling.band_slabs);
    }
    const Index span = Index(tiling.steps) * rows, start = part * span, walk = tiling.walk;
    const unsigned vectors = min(span, walk - start);
    own_steps = threadIdx.x < slots * rows ? tiling.by_rows.into(vectors + rows - 1 - row) : 0;
    first_walked = (start + row) * ALONG;
  }

  // Blocks that share their slabs have the same one.
  BN_INLINE unsigned team() const { return tiling.by_parts.into(blockIdx.x); }
  BN_INLINE Index next_slab() const { return slab + unsigned(tiling.slab_stride); }
  BN_INLINE Index end() const { return Form::COLUMN_SUMS ? band_end : Index(tiling.slabs); }
  BN_INLINE bool remains() const { return slab < end(); }
  BN_INLINE bool two_buffers() const {
    return Form::HELD || (Form::COLUMN_STEPS && tiling.buffers == 2);
  }
  BN_INLINE int next_buffer() const { return two_buffers() ? int(tiling.keep) - buffer : 0; }

  BN_INLINE void advance() {
    slab = next_slab();
    buffer = next_buffer();
  }

  BN_INLINE Index width() const { return Form::COLUMNS ? Index(tiling.width) : 1; }
  BN_INLINE Index first_cell(Index of_slab) const { return of_slab * Index(tiling.slab_cells); }

  BN_INLINE Place<Form> place(Index of_slab, int step) const {
    const Index stride = Index(tiling.rows) * ALONG;
    return {first_cell(of_slab) * width() + slot * ACROSS, first_walked + step * stride};
  }

  BN_INLINE int steps(Index of_slab) const {
    if (Form::HELD) return of_slab < end() ? Form::COLUMN_STEPS : 0;
    const bool inside = of_slab < end() && place(of_slab, 0).fixed < Index(tiling.cells) * width();
    return inside ? own_steps : 0;
  }

  BN_INLINE bool has_cell(unsigned in_slab) const {
    return in_slab < unsigned(tiling.slab_cells) && first_cell(slab) + in_slab < Index(tiling.cells);
  }
  BN_INLINE unsigned own_cell() const { return Form::ROWS ? slot : threadIdx.x; }
  BN_INLINE bool owns_cell() const { return Form::HELD || has_cell(own_cell()); }
  BN_INLINE bool leads() const { return Form::ROWS ? first_walked == 0 : part == 0; }
  BN_INLINE bool writes_cell() const { return owns_cell() && leads(); }
  BN_INLINE Index cell() const { return first_cell(slab) + own_cell(); }
  BN_INLINE typename Form::Place cell_place() const {
    return {first_cell(slab) * width() + column_of(own_cell(), 0), 0};
  }

  // A slab's columns are its fixed indices. Each cell has `width` of them, together or in turn.
  BN_INLINE unsigned column_of(unsigned in_slab, unsigned nth) const {
    if (Form::INTERLEAVED) return nth * unsigned(tiling.slab_cells) + in_slab;
    return in_slab * unsigned(width()) + nth;
  }
  BN_INLINE unsigned cell_of(unsigned column) const {
    if (Form::INTERLEAVED) return column % unsigned(tiling.slab_cells);
    return Form::COLUMNS ? tiling.by_width.into(column) : column;
  }

  template <class T>
  BN_INLINE T* shared(u64 offset) const {
    return reinterpret_cast<T*>(shared_memory() + unsigned(offset));
  }

  // A gap after every eighth cell keeps threads that are a vector apart on different banks.
  template <class Sweep>
  BN_INLINE auto& coefficients(unsigned in_slab) const {
    return shared<typename Sweep::Coefficients>(tiling.coefficients)[in_slab + in_slab / 8];
  }

  template <class Sweep>
  BN_INLINE auto& totals(unsigned in_slab) const {
    const u64 offset = tiling.totals + Sweep::LEVEL * tiling.totals_stride;
    return shared<typename Sweep::Totals>(offset)[in_slab];
  }

  BN_INLINE Slot parked(int step) const {
    return {unsigned(tiling.parked), step * unsigned(tiling.parked_step_bytes),
            unsigned(tiling.parked_threads)};
  }
};

}  // namespace bn

#endif  // BN_TILE_CUH
