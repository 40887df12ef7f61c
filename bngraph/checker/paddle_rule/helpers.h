// Stand-ins for the helpers of Paddle's decomp_utils.h, which the wheel does not ship.
// The primitives come first, from primitives.h or recorder.h.
#pragma once

#include <sstream>

#ifndef VLOG
#define VLOG(level) std::ostringstream()
#endif

namespace rules {
inline bool is_half_dtype(DataType dtype) {
  return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16;
}

template <typename T>
Tensor ConvertToOrig(const Tensor& x, DataType dtype) {
  return x.dtype() == dtype ? x : pir::cast<T>(x, dtype);
}

template <typename T>
Tensor ConvertToMT(const Tensor& x) {
  return ConvertToOrig<T>(x, is_half_dtype(x.dtype()) ? DataType::FLOAT32 : x.dtype());
}

inline bool find_value(const Longs& values, int64_t wanted) {
  return std::count(values.begin(), values.end(), wanted) > 0;
}

inline bool has_dynamic_shape(const Longs& dims) { return find_value(dims, -1); }

inline bool has_dynamic_shape(const Longs& dims, const Longs& axes) {
  for (int64_t axis : axes) {
    if (dims.at(axis < 0 ? axis + dims.size() : axis) < 0) return true;
  }
  return false;
}

inline Longs get_unsqueeze_dims(const Tensor& x, Longs axes) {
  Longs dims = x.shape();
  std::sort(axes.begin(), axes.end());
  for (int64_t axis : axes) dims.insert(dims.begin() + axis, 1);
  return dims;
}

inline phi::DDim get_reduce_dims_from_out(const phi::DDim& whole, const phi::DDim& part) {
  Longs axes;
  const int added = whole.size() - part.size();
  for (int i = 0; i < whole.size(); ++i) {
    if (whole[i] < 0) PD_THROW("get_reduce_dims_from_out needs static shapes");
    if (i < added || (part[i - added] == 1 && whole[i] != 1)) axes.push_back(i);
  }
  return common::make_ddim(axes);
}
}  // namespace rules

namespace rules::pir {
using rules::get_unsqueeze_dims;

template <typename T>
Tensor get_slice_vec(const Tensor& x, int64_t start, int64_t end) {
  return slice<T>(x, {0}, {start}, {end}, {1}, {});
}

template <typename T>
Tensor get_slice(const Tensor& x, int64_t index) {
  return get_slice_vec<T>(x, index, index + 1);
}

template <typename T>
Tensor get_unsqueeze_dims(const Tensor& shape, Longs axes) {
  std::vector<Tensor> extents;
  for (int64_t i = 0; i < shape.numel(); ++i) extents.push_back(get_slice<T>(shape, i));
  std::sort(axes.begin(), axes.end());
  for (int64_t axis : axes) extents.insert(extents.begin() + axis, full<T>({1}, 1, shape.dtype()));
  return concat<T>(extents);
}

namespace stand_in {
inline Longs Range(int64_t start, int64_t end, const Longs& skipped = {}) {
  Longs range;
  for (int64_t i = start; i < end; ++i) {
    if (!find_value(skipped, i)) range.push_back(i);
  }
  return range;
}

inline Longs WithOnes(Longs leading, int64_t ones) {
  leading.resize(leading.size() + ones, 1);
  return leading;
}

// Always asks the tensor, which is right for static and dynamic shapes alike.
template <typename T>
Tensor Count(const Tensor& x, const Longs& axes) {
  Tensor count = full<T>({1}, 1, DataType::INT64);
  for (int64_t axis : axes) count = count * get_slice<T>(shape64<T>(x), axis);
  return reshape<T>(cast<T>(count, x.dtype()), Longs{});
}

using Optional = paddle::optional<Tensor>;
}  // namespace stand_in

template <typename T>
class BatchNormDecompHelper {
 public:
  BatchNormDecompHelper(const Tensor& x, const stand_in::Optional&, const stand_in::Optional&,
                        const std::string& layout)
      : rank_(x.dims().size()), channel_(layout == "NCHW" ? 1 : rank_ - 1) {}

  Longs GetReduceAxis() const { return stand_in::Range(0, rank_, {channel_}); }
  Longs GetScaleBiasNewShape() const { return stand_in::WithOnes({0}, rank_ - channel_ - 1); }
  Tensor GetNHW(const Tensor& x) const { return stand_in::Count<T>(x, GetReduceAxis()); }

 private:
  int64_t rank_, channel_;
};

template <typename T>
class InstanceNormDecompHelper {
 public:
  explicit InstanceNormDecompHelper(const Tensor& x) : dims_(x.shape()) {}

  Longs GetDims() const { return dims_; }
  Longs GetReduceAxis() const { return stand_in::Range(2, dims_.size()); }
  Longs GetNPlusReduceAxis() const { return stand_in::Range(0, dims_.size(), {1}); }
  Tensor GetHW(const Tensor& x) const { return stand_in::Count<T>(x, GetReduceAxis()); }

 private:
  Longs dims_;
};

class LayerNormDecompHelper {
 public:
  LayerNormDecompHelper(const Tensor& x, const stand_in::Optional&, const stand_in::Optional&,
                        int begin)
      : rank_(x.dims().size()), begin_(begin < 0 ? begin + rank_ : begin) {}

  template <typename T>
  Tensor Process(const Tensor& flat, const Tensor& x) const {
    const Longs dims = x.shape(), trailing(dims.begin() + begin_, dims.end());
    if (!has_dynamic_shape(trailing)) return reshape<T>(flat, trailing);
    return backend::reshape<T>(flat, get_slice_vec<T>(shape64<T>(x), begin_, rank_));
  }

  template <typename T>
  Tensor GetNormalizedNumel(const Tensor& x) const {
    return stand_in::Count<T>(x, stand_in::Range(begin_, rank_));
  }

 private:
  int64_t rank_, begin_;
};

template <typename T>
class GroupNormDecompHelper {
 public:
  GroupNormDecompHelper(const Tensor& x, const stand_in::Optional&, const stand_in::Optional&,
                        int64_t groups, const std::string& layout)
      : x_(x), groups_(groups), rank_(x.dims().size()),
        channel_(layout == "NCHW" ? 1 : rank_ - 1) {}

  Tensor Split(const Tensor& whole) const {
    std::vector<Tensor> extents;
    for (int64_t i = 0; i < rank_; ++i) extents.push_back(get_slice<T>(shape64<T>(x_), i));
    const Tensor groups = full<T>({1}, groups_, DataType::INT64);
    extents[channel_] = full<T>({1}, -1, DataType::INT64);
    extents.insert(extents.begin() + channel_, groups);
    return backend::reshape<T>(whole, concat<T>(extents));
  }

  Tensor Merge(const Tensor& split) const { return backend::reshape<T>(split, shape64<T>(x_)); }
  Tensor GetHW(const Tensor& split) const { return stand_in::Count<T>(split, GetReduceAxis()); }
  Longs GetReduceAxis() const { return stand_in::Range(1, rank_ + 1, {channel_}); }

  Longs GetReduceAxisExceptChannel() const {
    return stand_in::Range(0, rank_ + 1, {channel_, channel_ + 1});
  }

  Longs GetScaleBiasNewShape() const {
    return stand_in::WithOnes({groups_, -1}, rank_ - channel_ - 1);
  }

  Longs GetMeanVarSqueezeAxis() const {
    Longs axes(channel_ - 1, 1);
    axes.resize(rank_ - 1, -1);
    return axes;
  }

 private:
  Tensor x_;
  int64_t groups_, rank_, channel_;
};
}  // namespace rules::pir
#include "../../targets/paddle/helpers/stand_ins.h"
