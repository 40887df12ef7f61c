// What kernels need from the hardware. It includes no header, which keeps NVRTC quick.
// All PTX sits in the one conditional section, which the CPU emulator supplies for itself.
#ifndef BN_DEVICE_CUH
#define BN_DEVICE_CUH

namespace bn {

struct half { unsigned short bits; };
struct bfloat { unsigned short bits; };

template <class T, int N>
struct alignas(sizeof(T) * N) Pack { T lane[N]; };

__device__ __forceinline__ float widen(bfloat value) {
  return __uint_as_float(unsigned(value.bits) << 16);
}

// Round to nearest even, for hardware with no instruction for it.
__device__ __forceinline__ bfloat round_to_bfloat(float value) {
  if (value != value) return {0x7fff};
  const unsigned bits = __float_as_uint(value);
  return {static_cast<unsigned short>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

#ifndef BN_EMULATED

__device__ __forceinline__ float widen(half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ __forceinline__ half to_half(float value) {
  half narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
}

__device__ __forceinline__ bfloat to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
  bfloat narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
#else
  return round_to_bfloat(value);
#endif
}

// A value moves as the machine word of its size, so that it takes one instruction.
template <int BYTES> struct WordOfSize;
template <> struct WordOfSize<1> { using type = unsigned char; };
template <> struct WordOfSize<2> { using type = unsigned short; };
template <> struct WordOfSize<4> { using type = unsigned; };
template <> struct WordOfSize<8> { using type = uint2; };
template <> struct WordOfSize<16> { using type = uint4; };
template <class P> using Word = typename WordOfSize<sizeof(P)>::type;

template <class To, class From>
__device__ __forceinline__ To same_bits(const From& from) {
  union { From from; To to; } both = {from};
  return both.to;
}

template <class P>
__device__ __forceinline__ Word<P>* global_word(const P* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<Word<P>*>(const_cast<P*>(address));
}

template <class P>
__device__ __forceinline__ P load(const P* from) {
  const Word<P> word = *global_word(from);
  return same_bits<P>(word);
}

// Past L1, for what another block of this launch wrote.
template <class P>
__device__ __forceinline__ P load_shared_by_blocks(const P* from) {
  return same_bits<P>(__ldcg(global_word(from)));
}

template <class P>
__device__ __forceinline__ P load_last_use(const P* from) {
  return same_bits<P>(__ldcs(global_word(from)));
}

template <class P>
__device__ __forceinline__ void store(P* to, P value) {
  *global_word(to) = same_bits<Word<P>>(value);
}

template <class P>
__device__ __forceinline__ void store_shared_by_blocks(P* to, P value) {
  __stcg(global_word(to), same_bits<Word<P>>(value));
}

template <class P>
__device__ __forceinline__ void store_streaming(P* to, P value) {
  __stcs(global_word(to), same_bits<Word<P>>(value));
}

// Starts a copy into shared memory. The slot is undefined until this thread has waited for it.
template <class P>
__device__ __forceinline__ void park(P* slot, const P* from) {
#if __CUDA_ARCH__ >= 800
  [[maybe_unused]] const unsigned to = static_cast<unsigned>(__cvta_generic_to_shared(slot));
  if constexpr (sizeof(P) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else if constexpr (sizeof(P) >= 4)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(sizeof(P))
                 : "memory");
  else
#endif
    *slot = load(from);
}

// Makes one group of the copies that this thread has started since the last. It may be empty.
__device__ __forceinline__ void close_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all closed groups but the latest few.
template <int LATEST>
__device__ __forceinline__ void wait_groups_but() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
#endif
}

__device__ __forceinline__ void wait_parked() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Hides where a loop's counter came from. The compiler would otherwise give each address that
// depends on it a counter of its own, and run out of registers.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ unsigned char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<unsigned char*>(dynamic_shared);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

__device__ __forceinline__ unsigned add_to_counter(unsigned* counter, unsigned amount) {
#if __CUDA_ARCH__ >= 700
  unsigned before;
  asm volatile("atom.add.acq_rel.gpu.u32 %0, [%1], %2;"
               : "=r"(before) : "l"(counter), "r"(amount) : "memory");
#else
  __threadfence();
  const unsigned before = atomicAdd(counter, amount);
  __threadfence();
#endif
  return before;
}

__device__ __forceinline__ unsigned read_counter(const unsigned* counter) {
#if __CUDA_ARCH__ >= 700
  unsigned seen;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
#else
  const unsigned seen = *static_cast<const volatile unsigned*>(counter);
  __threadfence();
#endif
  return seen;
}

#endif  // BN_EMULATED

// A barrier that orders the global writes of `parties` resident blocks, at most 65,536. Just
// one of them `is_first`.
//
// Their arrivals add up to exactly one ROUND, so the counter's high half changes when the last
// comes, and its low half is zero again. It therefore needs no reset, and serves any group next.
//
// Each poll is a round trip to L2, so PATIENCE of them take some seconds. Then it traps.
// Unlike a clock, their count stands still while the kernel is preempted.
template <unsigned PATIENCE = 1u << 25>
__device__ __forceinline__ void meet(unsigned* counter, unsigned parties, bool is_first) {
  constexpr unsigned ROUND = 1u << 16;
  __syncthreads();
  if (threadIdx.x == 0) {
    const unsigned share = is_first ? ROUND - (parties - 1) : 1;
    const unsigned before = add_to_counter(counter, share);
#pragma unroll 1
    for (unsigned seen = before + share, polls = 0; (seen ^ before) < ROUND; ++polls) {
      if (polls == PATIENCE) __trap();
      seen = read_counter(counter);
    }
  }
  __syncthreads();
}

}  // namespace bn

#endif  // BN_DEVICE_CUH
