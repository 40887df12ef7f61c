// What a composite rule may call. Paddle's wheel exports the primitives but ships no header for
// them, so they are declared here as paddlepaddle 3.3 defines them.
//
// In rules::pir, T = LazyTensor appends operations to the current PIR program, and T = Tensor runs
// them at once through the public C++ API. In rules::prim they are the older system's own.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "paddle/common/ddim.h"
#include "paddle/common/enforce.h"
#include "paddle/fluid/pir/dialect/operator/ir/op_type.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/common/amp_type_traits.h"
#include "paddle/phi/core/extended_tensor.h"
#include "paddle/pir/include/core/value.h"

using Longs = std::vector<int64_t>;

namespace phi::funcs {
DDim BroadcastTwoDims(const DDim&, const DDim&, int axis = -1);
}

namespace paddle::primitive {
// The members mirror the library's class, which supplies the virtual functions.
struct LazyTensor : phi::ExtendedTensor, phi::TypeInfoTraits<phi::TensorBase, LazyTensor> {
  explicit LazyTensor(pir::Value made)
      : value(made), shape(made.type().dyn_cast<dialect::DenseTensorType>().dims()) {}
  ~LazyTensor() override;
  static const char* name() { return "LazyTensor"; }

  pir::Value value;
  phi::DDim shape;
  phi::Place device;
};

template <typename T> void set_output(const Tensor&, Tensor*);
template <typename T> void by_pass(const Tensor&, Tensor*);
}  // namespace paddle::primitive

namespace paddle::primitive::backend {
using experimental::IntArray;
template <typename T> Tensor full(const IntArray&, const phi::Scalar&, DataType, Place);
template <typename T> Tensor full_with_tensor(const Tensor&, const phi::Scalar&, DataType, Place);
template <typename T> Tensor pow(const Tensor&, const phi::Scalar&);
template <typename T> Tensor scale(const Tensor&, const phi::Scalar&, const phi::Scalar&, bool);
template <typename T> Tensor concat(const std::vector<Tensor>&, const phi::Scalar&);
template <typename T> Tensor cumsum(const Tensor&, const phi::Scalar&, bool, bool, bool);
template <typename T> Tensor reshape(const Tensor&, const Tensor&);
template <typename T> Tensor expand(const Tensor&, const Tensor&);
}  // namespace paddle::primitive::backend

namespace paddle::prim {
using experimental::IntArray;
using experimental::Scalar;
template <typename T> void set_output(const Tensor&, Tensor*);
template <typename T> void by_pass(const Tensor&, Tensor*);
template <typename T>
Tensor full(const IntArray&, const Scalar&, DataType = DataType::FLOAT32, const Place& = CPUPlace());
template <typename T> Tensor pow(const Tensor&, const Scalar&);
template <typename T>
Tensor scale(const Tensor&, const Scalar& = 1, const Scalar& = 0, bool = true);
template <typename T> Tensor concat(const std::vector<Tensor>&, const Scalar& = 0);
template <typename T> Tensor cumsum(const Tensor&, const Scalar&, bool, bool, bool);
}  // namespace paddle::prim

namespace rules {
using paddle::Tensor;
using paddle::experimental::IntArray;
using paddle::experimental::Scalar;
using paddle::primitive::LazyTensor;
using phi::DataLayout;
using phi::DataType;
using phi::Place;
namespace api = paddle::experimental;
namespace lazy = paddle::primitive::backend;

template <typename T>
constexpr bool kLazy = std::is_same_v<T, LazyTensor>;

namespace prim {
using namespace paddle::prim;
}
}  // namespace rules

#define PIR_PRIMITIVE(op, parameters, arguments)     \
  namespace paddle::primitive::backend {             \
  template <typename T> Tensor op parameters;        \
  }                                                  \
  namespace rules::pir {                             \
  template <typename T> Tensor op parameters {       \
    if constexpr (kLazy<T>) return lazy::op<T> arguments; \
    else return api::op arguments;                   \
  }                                                  \
  }
#define PRIMITIVE(op, parameters, arguments)  \
  PIR_PRIMITIVE(op, parameters, arguments)    \
  namespace paddle::prim {                    \
  template <typename T> Tensor op parameters; \
  }
#define UNARY(op) PRIMITIVE(op, (const Tensor& x), (x))
#define BINARY(op) PRIMITIVE(op, (const Tensor& x, const Tensor& y), (x, y))

UNARY(abs) UNARY(assign) UNARY(bitwise_not) UNARY(cos) UNARY(erf) UNARY(exp) UNARY(floor)
UNARY(isfinite) UNARY(isnan) UNARY(log) UNARY(sigmoid) UNARY(sign) UNARY(sin) UNARY(sqrt)
UNARY(tanh)
BINARY(add) BINARY(bitwise_and) BINARY(bitwise_or) BINARY(bitwise_xor) BINARY(divide)
BINARY(elementwise_pow) BINARY(equal) BINARY(greater_equal) BINARY(greater_than)
BINARY(less_equal) BINARY(less_than) BINARY(maximum) BINARY(minimum) BINARY(multiply)
BINARY(not_equal) BINARY(subtract)
PRIMITIVE(cast, (const Tensor& x, DataType dtype), (x, dtype))
PRIMITIVE(expand, (const Tensor& x, const IntArray& shape), (x, shape))
PRIMITIVE(reshape, (const Tensor& x, const IntArray& shape), (x, shape))
PRIMITIVE(tile, (const Tensor& x, const IntArray& repeats), (x, repeats))
PRIMITIVE(transpose, (const Tensor& x, const std::vector<int>& order), (x, order))
PRIMITIVE(where, (const Tensor& test, const Tensor& x, const Tensor& y), (test, x, y))
PRIMITIVE(max, (const Tensor& x, const IntArray& axes = {}, bool keep = false), (x, axes, keep))
PRIMITIVE(min, (const Tensor& x, const IntArray& axes = {}, bool keep = false), (x, axes, keep))
PRIMITIVE(prod, (const Tensor& x, const IntArray& axes, bool keep, bool all), (x, axes, keep, all))
PRIMITIVE(matmul,
          (const Tensor& x, const Tensor& y, bool flip_x = false, bool flip_y = false),
          (x, y, flip_x, flip_y))
PRIMITIVE(sum,
          (const Tensor& x, const IntArray& axes = {}, DataType dtype = DataType::UNDEFINED,
           bool keep = false),
          (x, axes, dtype, keep))
PRIMITIVE(slice,
          (const Tensor& x, const Longs& axes, const IntArray& starts, const IntArray& ends,
           const Longs& inferred, const Longs& dropped),
          (x, axes, starts, ends, inferred, dropped))
#define PIR_UNARY(op)                         \
  PIR_PRIMITIVE(op, (const Tensor& x), (x))   \
  namespace rules::pir::backend {             \
  using pir::op;                              \
  }
PIR_UNARY(acos) PIR_UNARY(asin) PIR_UNARY(atan) PIR_UNARY(ceil) PIR_UNARY(cosh) PIR_UNARY(expm1)
PIR_UNARY(log1p) PIR_UNARY(sinh) PIR_UNARY(tan) PIR_UNARY(trunc)
PIR_PRIMITIVE(atan2, (const Tensor& x, const Tensor& y), (x, y))
PIR_PRIMITIVE(round, (const Tensor& x, int decimals), (x, decimals))
PIR_PRIMITIVE(logical_and, (const Tensor& x, const Tensor& y), (x, y))
PIR_PRIMITIVE(logical_not, (const Tensor& x), (x))
PIR_PRIMITIVE(logical_or, (const Tensor& x, const Tensor& y), (x, y))
PIR_PRIMITIVE(rsqrt, (const Tensor& x), (x))
PIR_PRIMITIVE(shape64, (const Tensor& x), (x))
PIR_PRIMITIVE(reduce_as, (const Tensor& x, const Tensor& like), (x, like))
PIR_PRIMITIVE(squeeze, (const Tensor& x, const IntArray& axes = {}), (x, axes))
PIR_PRIMITIVE(unsqueeze, (const Tensor& x, const IntArray& axes = {}), (x, axes))

// These differ between the two routes: the PIR backend has a Scalar type of its own, and takes
// shapes that are known only at run time.
namespace rules::pir {
template <typename T>
Tensor full(const IntArray& shape, const Scalar& value, DataType dtype = DataType::FLOAT32,
            Place place = Place()) {
  if constexpr (kLazy<T>) return lazy::full<T>(shape, value, dtype, place);
  else return api::full(shape, value, dtype, phi::CPUPlace());
}

template <typename T>
Tensor full_scalar(const Scalar& value, DataType dtype = DataType::FLOAT32, Place place = Place()) {
  return full<T>(Longs{}, value, dtype, place);
}

template <typename T>
Tensor pow(const Tensor& x, const Scalar& exponent) {
  if constexpr (kLazy<T>) return lazy::pow<T>(x, exponent);
  else return api::pow(x, exponent);
}

template <typename T>
Tensor scale(const Tensor& x, const Scalar& factor = 1, const Scalar& bias = 0, bool after = true) {
  if constexpr (kLazy<T>) return lazy::scale<T>(x, factor, bias, after);
  else return api::scale(x, factor, bias, after);
}

template <typename T>
Tensor concat(const std::vector<Tensor>& parts, const Scalar& axis = 0) {
  if constexpr (kLazy<T>) return lazy::concat<T>(parts, axis);
  else return api::concat(parts, axis);
}

template <typename T>
void set_output(const Tensor& value, Tensor* out) {
  if (!out) PD_THROW("set_output was given a null pointer: that gradient was not asked for");
  if constexpr (kLazy<T>) paddle::primitive::set_output<T>(value, out);
  else *out = value;
}

template <typename T>
void by_pass(const Tensor& value, Tensor* out) {
  set_output<T>(assign<T>(value), out);
}

namespace backend {
using pir::atan2;
using pir::expand;
using pir::full;
using pir::logical_and;
using pir::logical_not;
using pir::logical_or;
using pir::reshape;
using pir::round;

template <typename T>
Tensor cumsum(const Tensor& x, const Scalar& axis, bool flatten, bool exclusive, bool reverse) {
  if constexpr (kLazy<T>) return lazy::cumsum<T>(x, axis, flatten, exclusive, reverse);
  else return api::cumsum(x, axis, flatten, exclusive, reverse);
}

template <typename T>
Tensor reshape(const Tensor& x, const Tensor& shape) {
  if constexpr (kLazy<T>) return lazy::reshape<T>(x, shape);
  else return api::reshape(x, IntArray(shape));
}

template <typename T>
Tensor expand(const Tensor& x, const Tensor& shape) {
  if constexpr (kLazy<T>) return lazy::expand<T>(x, shape);
  else return api::expand(x, IntArray(shape));
}

template <typename T>
Tensor full_with_tensor(const Tensor& shape, const Scalar& value,
                        DataType dtype = DataType::FLOAT32, Place place = Place()) {
  if constexpr (kLazy<T>) return lazy::full_with_tensor<T>(shape, value, dtype, place);
  else return full<T>(IntArray(shape), value, dtype);
}
}  // namespace backend
}  // namespace rules::pir
