// Numbers, and the three ways in which a thread reads or writes one vector's worth of an array.
#ifndef BN_VALUES_CUH
#define BN_VALUES_CUH

#define BN_INLINE __device__ __forceinline__

namespace bn {

using u64 = unsigned long long;

template <bool FIRST, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };

BN_INLINE float infinity() { return __uint_as_float(0x7f800000u); }

// Unlike fmax and fmin, these pass a NaN on.
template <class T> BN_INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> BN_INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> BN_INLINE T relu(T a) { return a < T(0) ? T(0) : a; }
template <class T> BN_INLINE T sign(T a) { return T(a > T(0)) - T(a < T(0)); }

// A product that is never fused into a sum, so that it rounds alike in every kernel.
BN_INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
BN_INLINE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// What float(value) leaves out.
BN_INLINE float low_part(double value) {
  const float high = float(value);
  return fabsf(high) < infinity() ? float(value - high) : 0.f;
}

// One byte of a boolean array that holds N elements.
template <int N> struct Bits { unsigned char bits; };
using Truth = unsigned char;

BN_INLINE float widen(float value) { return value; }
BN_INLINE double widen(double value) { return value; }
BN_INLINE bool widen(Truth value) { return value != 0; }
BN_INLINE float widen(int label) { return float(label); }
BN_INLINE float widen(long long label) { return float(label); }

template <class V> BN_INLINE void narrow(V value, half& to) { to = to_half(float(value)); }
template <class V> BN_INLINE void narrow(V value, bfloat& to) { to = to_bfloat(float(value)); }
template <class V, class T> BN_INLINE void narrow(V value, T& to) { to = T(value); }

template <class T, class Offset>
BN_INLINE T load_element(const T* array, Offset offset) { return load(array + offset); }

template <int N, class Offset>
BN_INLINE Truth load_element(const Bits<N>* array, Offset offset) {
  return load(array + offset / N).bits >> offset % N & 1;
}

template <class T, class Offset, class V>
BN_INLINE void store_element(T* array, Offset offset, V value) {
  T element;
  narrow(value, element);
  store(array + offset, element);
}

// One thread's place among the vectors that wait in shared memory. Threads lie side by side.
struct Slot {
  // In bytes: where parked vectors start, and this step's among them.
  unsigned start, step, threads;

  template <class Piece>
  BN_INLINE Piece* piece(unsigned bytes_before) const {
    const unsigned own = start + bytes_before * threads + threadIdx.x * unsigned(sizeof(Piece));
    return reinterpret_cast<Piece*>(shared_memory() + own + step);
  }
};

// N neighbours in memory, moved in aligned pieces of up to 16 bytes. Narrow elements stay packed
// in words until they are used, which halves the registers that a batch takes.
template <class T, int N>
struct Vector {
  static constexpr int BYTES = sizeof(T) * N, PIECE_BYTES = BYTES < 16 ? BYTES : 16;
  static constexpr bool PACKED = sizeof(T) < 4 && BYTES >= 4;
  using Unit = typename Choice<PACKED, unsigned, T>::type;
  static constexpr int PER_UNIT = sizeof(Unit) / sizeof(T), UNITS = PIECE_BYTES / sizeof(Unit);
  static constexpr int PIECES = BYTES / PIECE_BYTES;
  using Piece = Pack<Unit, UNITS>;

  Piece pieces[PIECES];

  BN_INLINE T element(int lane) const {
    const Unit unit = pieces[lane / PER_UNIT / UNITS].lane[lane / PER_UNIT % UNITS];
    if constexpr (!PACKED) return unit;
    else if constexpr (sizeof(T) == 1) return Truth(unit >> lane % 4 * 8);
    else return {static_cast<unsigned short>(unit >> lane % 2 * 16)};
  }
  BN_INLINE auto operator[](int lane) const { return widen(element(lane)); }

  // Lanes are set in order.
  template <class V>
  BN_INLINE void set(int lane, V value) {
    T narrowed;
    narrow(value, narrowed);
    Unit& unit = pieces[lane / PER_UNIT / UNITS].lane[lane / PER_UNIT % UNITS];
    if constexpr (PACKED) {
      unsigned bits;
      if constexpr (sizeof(T) == 1) bits = narrowed; else bits = narrowed.bits;
      unit = lane % PER_UNIT ? unit | bits << lane % PER_UNIT * 8 * sizeof(T) : bits;
    } else {
      unit = narrowed;
    }
  }

  template <class Offsets, class Place>
  BN_INLINE void load(const T* array, Offsets offsets, Place at, bool last_use = false) {
    const Piece* from = reinterpret_cast<const Piece*>(array + offsets(at));
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
      pieces[i] = last_use ? load_last_use(from + i) : bn::load(from + i);
  }

  // A streaming store leaves L2 to the inputs that are still to be read again.
  template <class Offsets, class Place>
  BN_INLINE void store(T* array, Offsets offsets, Place at, bool streaming) const {
    T* start = array + offsets(at);
    if (at.whole()) {
      Piece* to = reinterpret_cast<Piece*>(start);
#pragma unroll
      for (int i = 0; i < PIECES; ++i)
        streaming ? store_streaming(to + i, pieces[i]) : bn::store(to + i, pieces[i]);
    } else {
#pragma unroll
      for (int lane = 0; lane < N; ++lane)
        if (at.has(lane)) bn::store(start + lane, element(lane));
    }
  }

  template <class Offset>
  static BN_INLINE void park(Slot slot, int before, const T* array, Offset offset) {
    const Piece* from = reinterpret_cast<const Piece*>(array + offset);
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
      bn::park(slot.piece<Piece>(before + i * PIECE_BYTES), from + i);
  }

  BN_INLINE void unpark(Slot slot, int before) {
#pragma unroll
    for (int i = 0; i < PIECES; ++i) pieces[i] = *slot.piece<Piece>(before + i * PIECE_BYTES);
  }
};

template <int N>
struct Vector<Bits<N>, N> {
  Bits<N> byte;

  BN_INLINE bool operator[](int lane) const { return byte.bits >> lane & 1; }
  BN_INLINE void set(int lane, bool value) { byte.bits = (lane ? byte.bits : 0) | value << lane; }

  template <class Offsets, class Place>
  BN_INLINE void load(const Bits<N>* array, Offsets offsets, Place at, bool = false) {
    byte = bn::load(array + u64(offsets(at)) / N);
  }

  template <class Offsets, class Place>
  BN_INLINE void store(Bits<N>* array, Offsets offsets, Place at, bool) const {
    bn::store(array + u64(offsets(at)) / N, byte);
  }

  template <class Offset>
  static BN_INLINE void park(Slot slot, int before, const Bits<N>* array, Offset offset) {
    bn::park(slot.piece<Bits<N>>(before), array + u64(offset) / N);
  }

  BN_INLINE void unpark(Slot slot, int before) { byte = *slot.piece<Bits<N>>(before); }
};

template <class T> struct ElementOf { using type = T; };
template <int N> struct ElementOf<Bits<N>> { using type = Truth; };

// N elements anywhere, each with an offset of its own.
template <class T, int N>
struct Scattered {
  typename ElementOf<T>::type elements[N];

  BN_INLINE auto operator[](int lane) const { return widen(elements[lane % N]); }

  template <class V>
  BN_INLINE void set(int lane, V value) { narrow(value, elements[lane]); }

  template <class Offsets, class Place>
  BN_INLINE void load(const T* array, Offsets offsets, Place at, bool = false) {
#pragma unroll
    for (int lane = 0; lane < N; ++lane) elements[lane] = load_element(array, offsets(at + lane));
  }

  template <class Offsets, class Place>
  BN_INLINE void store(T* array, Offsets offsets, Place at, bool) const {
#pragma unroll
    for (int lane = 0; lane < N; ++lane)
      if (at.has(lane)) bn::store(array + offsets(at + lane), elements[lane]);
  }
};

// One element that serves every lane.
template <class T> using Uniform = Scattered<T, 1>;

}  // namespace bn

#endif  // BN_VALUES_CUH
