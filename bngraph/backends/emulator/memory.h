// The emulated device's memory: arrays between guard pages, and what kernels moved through them.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <map>

constexpr unsigned char POISON = 0xff;  // a NaN in every float format

inline size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Lazily committed memory whose 16-aligned span ends at a guard page.
class Guarded {
 public:
  explicit Guarded(size_t bytes) {
    const size_t guard = round_up(1 << 18, sysconf(_SC_PAGESIZE));
    const size_t usable = round_up(bytes, sysconf(_SC_PAGESIZE));
    size_ = usable + 2 * guard;
    mapping_ = mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping_ == MAP_FAILED) return;
    unsigned char* pages = static_cast<unsigned char*>(mapping_) + guard;
    if (mprotect(pages, usable, PROT_READ | PROT_WRITE) != 0) return;
#ifdef MADV_NOHUGEPAGE
    madvise(pages, usable, MADV_NOHUGEPAGE);
#endif
    start = pages + usable - round_up(bytes, 16);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() {
    if (mapping_ != MAP_FAILED) munmap(mapping_, size_);
  }

  bool maps(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(mapping_) < size_;
  }

  unsigned char* start = nullptr;  // null when memory ran out

 private:
  void* mapping_;
  size_t size_;
};

// Python reads and writes this struct in place.
struct Array {
  uintptr_t start, end;
  uint64_t loaded, stored, writable;
  Guarded* pages;
};

class Memory {
 public:
  Array* allocate(size_t bytes, size_t misalignment) {
    auto* pages = new Guarded(misalignment + bytes);
    if (!pages->start) return delete pages, nullptr;
    const uintptr_t start = reinterpret_cast<uintptr_t>(pages->start) + misalignment;
    return &(arrays_[start] = {start, start + bytes, 0, 0, true, pages});
  }

  void release(Array* array) {
    for (Array*& known : recent_) known = nullptr;
    const uintptr_t start = array->start;
    delete array->pages;
    arrays_.erase(start);
  }

  Array* holding(uintptr_t address, size_t bytes) {
    auto holds = [&](const Array* array) {
      return array && array->start <= address && address < array->end &&
             bytes <= array->end - address;
    };
    for (Array* known : recent_)
      if (holds(known)) return known;
    auto after = arrays_.upper_bound(address);
    if (after == arrays_.begin() || !holds(&(--after)->second)) return nullptr;
    return recent_[next_++ % 4] = &after->second;
  }

  // For messages: the array whose guard pages an address fell in, if any.
  const Array* near(const void* address) const {
    for (const auto& [start, array] : arrays_)
      if (array.pages->maps(address)) return &array;
    return nullptr;
  }

 private:
  std::map<uintptr_t, Array> arrays_;
  Array* recent_[4] = {};
  unsigned next_ = 0;
};
