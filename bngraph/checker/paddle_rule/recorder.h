// Paddle's Tensor and primitives without Paddle: each operation is a request to Python, which
// answers with the result's id, dtype and dimensions. The including file calls Serve.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cstdint>
#include <cstring>
#include <deque>
#include <iostream>
#include <numeric>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "numbers.h"

namespace recorder {
using Integer = Number<long>;
using Single = Number<float>;
using Double = Number<double>;
using Longs = std::vector<Integer>;

// In the order of DTYPES in tensors.py.
enum class DataType {
  UNDEFINED, BOOL, INT32, INT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64,
  UINT8, INT8, INT16, UINT16, COMPLEX64, COMPLEX128
};
enum class DataLayout {
  kNCHW, kNHWC, kNCDHW, kNDHWC, kAnyLayout,
  NCHW = kNCHW, NHWC = kNHWC, NCDHW = kNCDHW, NDHWC = kNDHWC, ANY = kAnyLayout
};
struct Place {};
struct LazyTensor {};

// In a static graph, an attribute may be a tensor instead.
inline bool AssumeNoTensor() {
  Tell("assume", "no attribute is given as a tensor");
  return false;
}

struct DDim {
  Longs extents;
  int size() const { return extents.size(); }
  Integer operator[](int i) const { return extents[Checked(i)]; }
  Integer& operator[](int i) { return extents[Checked(i)]; }
  Integer at(int i) const { return extents[Checked(i)]; }
  int Checked(int i) const {
    if (i < 0 || i >= size()) throw std::out_of_range("on reading an extent beyond the rank");
    return i;
  }
  Integer Product() const {
    Integer count = 1;
    for (Integer extent : extents) count *= extent;
    return count;
  }
  bool operator==(const DDim& other) const { return extents == other.extents; }
  bool operator!=(const DDim& other) const { return extents != other.extents; }
};

struct IntArray {
  Longs items;
  IntArray() = default;
  IntArray(std::initializer_list<Integer> given) : items(given) {}
  template <typename V>
  IntArray(const std::vector<V>& given) : items(given.begin(), given.end()) {}
  const Longs& GetData() const { return items; }
  bool FromTensor() const { return AssumeNoTensor(); }
  size_t size() const { return items.size(); }
  Integer operator[](int i) const { return items.at(i); }
};

struct Scalar {
  Number<double> number;
  template <typename V, typename = std::enable_if_t<kNumber<V>>>
  Scalar(V value) : number(value) {}
  template <typename V> V to() const { return static_cast<V>(number); }
  bool FromTensor() const { return AssumeNoTensor(); }
};

struct Tensor {
  int id = 0;
  DataType kind = DataType::UNDEFINED;
  DDim extents;

  Tensor() = default;
  Tensor(int id, DataType kind, DDim extents) : id(id), kind(kind), extents(extents) {}
  // Paddle follows a null pointer here if the tensor was never set.
  const Tensor& Set() const;
  const DDim& dims() const { return Set().extents; }
  Longs shape() const { return dims().extents; }
  DataType dtype() const { return Set().kind; }
  DataType type() const { return dtype(); }
  Place place() const { return {}; }
  bool defined() const { return id; }
  Integer numel() const { return dims().Product(); }
  Integer size() const { return numel(); }
  Tensor sum(const IntArray& = {}, DataType = DataType::UNDEFINED, bool = false) const;
  Tensor max(const IntArray& = {}, bool = false) const;
  Tensor scale(const Scalar& = 1, const Scalar& = 0, bool = true) const;
  Tensor pow(const Scalar&) const;
  Tensor pow(const Tensor&) const;
  Tensor expand(const IntArray&) const;
  Tensor tile(const IntArray&) const;
  Tensor abs() const;
  Tensor exp() const;
  Tensor log() const;
};

template <typename V>
struct Optional : std::optional<V> {
  using std::optional<V>::optional;
  const V& get() const { return this->value(); }
  const V* operator->() const { return get_ptr(); }
  const V& operator*() const { return *get_ptr(); }
  const V* get_ptr() const { return this->has_value() ? &this->value() : nullptr; }
  bool is_initialized() const { return this->has_value(); }
};

inline std::string Json(DataType dtype) { return Json(static_cast<int>(dtype)); }
inline std::string Json(const IntArray& list) { return Json(list.items); }
inline std::string Json(const Scalar& scalar) { return Json(scalar.number); }
inline std::string Json(const Tensor& tensor) { return "{\"id\":" + Json(tensor.id) + "}"; }

// Words that Python wrote.
struct Words {
  std::istringstream words;
  std::deque<Tensor> results;

  template <typename Type>
  Type Take() {
    if constexpr (std::is_same_v<Type, Tensor>) {
      return Tensor{Take<int>(), DataType(Take<int>()), DDim{Take<Longs>()}};
    } else if constexpr (std::is_same_v<Type, Optional<Tensor>>) {
      const Tensor tensor = Take<Tensor>();
      return tensor.id ? Type(tensor) : Type();
    } else if constexpr (std::is_same_v<Type, Tensor*>) {
      Tensor* slot = &results.emplace_back();
      return Take<bool>() ? slot : nullptr;
    } else if constexpr (std::is_same_v<Type, std::string>) {
      const Longs bytes = Take<Longs>();
      return std::string(bytes.begin(), bytes.end());
    } else if constexpr (kNumber<Type> || std::is_same_v<Type, Scalar>) {
      std::string word;
      words >> word;
      char* rest;
      Number<double> number = strtod(word.c_str(), &rest);
      if (*rest == '@') number.id = atoi(rest + 1);
      if constexpr (std::is_same_v<Type, Integer>) {
        Integer integer = number.plain;
        integer.id = number.id;
        return integer;
      } else {
        return static_cast<Type>(number);
      }
    } else {
      Longs list(Take<int>());
      for (Integer& item : list) item = Take<Integer>();
      if constexpr (std::is_same_v<Type, IntArray>) return list;
      else return Type(list.begin(), list.end());
    }
  }
};

template <typename... Arguments>
Tensor Record(const char* operation, const Arguments&... arguments) {
  return Words{std::istringstream(Ask(operation, arguments...))}.Take<Tensor>();
}

inline const Tensor& Tensor::Set() const {
  if (!id) Tell("escape", *this);
  return *this;
}
inline Tensor Tensor::sum(const IntArray& axes, DataType dtype, bool keep) const {
  return Record("sum", *this, axes, dtype, keep);
}
inline Tensor Tensor::pow(const Scalar& exponent) const { return Record("pow", *this, exponent); }
inline Tensor Tensor::expand(const IntArray& to) const { return Record("expand", *this, to); }
inline Tensor Tensor::max(const IntArray& axes, bool keep) const {
  return Record("max", *this, axes, keep);
}
inline Tensor Tensor::scale(const Scalar& factor, const Scalar& bias, bool after) const {
  return Record("scale", *this, factor, bias, after);
}
inline Tensor Tensor::pow(const Tensor& y) const { return Record("elementwise_pow", *this, y); }
inline Tensor Tensor::tile(const IntArray& times) const { return Record("tile", *this, times); }
inline Tensor Tensor::abs() const { return Record("abs", *this); }
inline Tensor Tensor::exp() const { return Record("exp", *this); }
inline Tensor Tensor::log() const { return Record("log", *this); }

// Paddle makes the number a tensor of the other operand's declared shape.
inline Tensor Like(const Tensor& x, const Scalar& y) {
  for (const Integer& extent : x.extents.extents) {
    if (extent.plain < 0) {
      throw std::runtime_error("in `+`, `-` or `/` of a tensor and a number (use full_scalar)");
    }
  }
  return Record("full", Longs{}, y, x.kind);
}

#define OPERATOR(sign, name) \
  inline Tensor operator sign(const Tensor& x, const Tensor& y) { return Record(name, x, y); }
#define WITH_SCALARS(sign, name)                                                              \
  OPERATOR(sign, name)                                                                        \
  inline Tensor operator sign(const Tensor& x, const Scalar& y) { return x sign Like(x, y); } \
  inline Tensor operator sign(const Scalar& x, const Tensor& y) { return Like(y, x) sign y; }
WITH_SCALARS(+, "add") WITH_SCALARS(-, "subtract") WITH_SCALARS(/, "divide")
OPERATOR(*, "multiply") OPERATOR(&, "bitwise_and") OPERATOR(|, "bitwise_or")
OPERATOR(<, "less_than") OPERATOR(<=, "less_equal") OPERATOR(==, "equal")
OPERATOR(>, "greater_than") OPERATOR(>=, "greater_equal") OPERATOR(!=, "not_equal")
inline Tensor operator*(const Tensor& x, const Scalar& y) { return Record("scale", x, y, 0, 1); }
inline Tensor operator*(const Scalar& x, const Tensor& y) { return y * x; }
inline Tensor operator-(const Tensor& x) { return x * -1; }
inline Tensor operator~(const Tensor& x) { return Record("bitwise_not", x); }

struct Log {
  template <typename V> const Log& operator<<(const V&) const { return *this; }
  const Log& operator<<(std::ostream& (*)(std::ostream&)) const { return *this; }
};

template <typename... Rest>
std::runtime_error Failure(const std::string& message = "", const Rest&...) {
  return std::runtime_error(message);
}
inline std::runtime_error Failure(const std::runtime_error& error) { return error; }

// Each line is one call: whether its tensors are new, and then the rule's arguments.
template <typename... Parameters>
void Serve(void (*rule)(Parameters...), int seconds) {
  const rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  requests = fdopen(dup(STDOUT_FILENO), "w");
  dup2(STDERR_FILENO, STDOUT_FILENO);
  while (true) {
    Words call{std::istringstream(ReadLine())};
    if (call.Take<bool>()) answers.clear();
    alarm(seconds);
    std::string last = "[\"stopped\"]";
    try {
      // Braces evaluate from left to right.
      std::tuple<std::decay_t<Parameters>...> arguments{call.Take<std::decay_t<Parameters>>()...};
      std::apply(rule, arguments);
      std::vector<int> ids;
      for (const Tensor& result : call.results) ids.push_back(result.id);
      last = "[\"returned\"," + Json(ids) + "]";
    } catch (const std::exception& error) {
      const std::string text = error.what();
      last = "[\"raised\"," + Json(std::vector<unsigned char>(text.begin(), text.end())) + "]";
    } catch (const Stopped&) {
    }
    alarm(0);
    Send(last);
  }
}
}  // namespace recorder

using recorder::Longs;

namespace common {
using recorder::DataLayout;
using recorder::DDim;
template <typename V = recorder::Integer>
std::vector<V> vectorize(const DDim& dims) {
  return std::vector<V>(dims.extents.begin(), dims.extents.end());
}
inline DDim make_ddim(const recorder::IntArray& extents) { return {extents.items}; }
inline recorder::Integer product(const DDim& dims) { return dims.Product(); }
inline DDim slice_ddim(const DDim& dims, int begin, int end) {
  DDim part;
  for (int i = begin; i < end; ++i) part.extents.push_back(dims[i]);
  return part;
}
inline DataLayout StringToDataLayout(const std::string& name) {
  if (name != "NCHW" && name != "NHWC") throw recorder::Failure("unknown data layout");
  return name == "NCHW" ? DataLayout::kNCHW : DataLayout::kNHWC;
}

namespace errors {
#define ERROR_KIND(name) \
  template <typename... Parts> auto name(const Parts&... parts) { return recorder::Failure(parts...); }
ERROR_KIND(InvalidArgument) ERROR_KIND(OutOfRange) ERROR_KIND(PreconditionNotMet)
ERROR_KIND(Unimplemented) ERROR_KIND(NotFound) ERROR_KIND(Unavailable) ERROR_KIND(Fatal)
}  // namespace errors
}  // namespace common

namespace phi {
using namespace common;
using recorder::DataType, recorder::IntArray, recorder::Place, recorder::Scalar;
using CPUPlace = Place;
namespace dtype {
template <typename T> struct MPTypeTrait { using Type = T; };
}

namespace funcs {
inline DDim BroadcastTwoDims(const DDim& x, const DDim& y) {
  DDim whole = x.size() < y.size() ? y : x;
  const DDim& part = x.size() < y.size() ? x : y;
  for (int i = 0, at = whole.size() - part.size(); i < part.size(); ++i, ++at) {
    if (part[i].plain < 0 || whole[at].plain < 0) recorder::Ask("lacks", "BroadcastTwoDims");
    if (whole[at] == 1) whole[at] = part[i];
    if (part[i] != 1 && part[i] != whole[at]) throw recorder::Failure("shapes do not broadcast");
  }
  return whole;
}
}  // namespace funcs
}  // namespace phi

namespace paddle {
using recorder::DataType, recorder::Tensor;
template <typename V> using optional = recorder::Optional<V>;
namespace experimental = phi;
namespace platform = phi;
constexpr std::nullopt_t none = std::nullopt;
}  // namespace paddle

#define VLOG(level) recorder::Log()
#define LOG(level) recorder::Log()
#define UNUSED
#define LIKELY(holds) (holds)
#define UNLIKELY(holds) (holds)
#define PD_THROW(...) throw recorder::Failure(__VA_ARGS__)
#define PADDLE_THROW PD_THROW
#define PADDLE_ENFORCE(holds, ...) do { if (!(holds)) PD_THROW(__VA_ARGS__); } while (false)
#define PD_CHECK PADDLE_ENFORCE
#define PADDLE_ENFORCE_NOT_NULL(pointer, ...) PADDLE_ENFORCE(pointer, __VA_ARGS__)
#define PADDLE_ENFORCE_EQ(a, b, ...) PADDLE_ENFORCE((a) == (b), __VA_ARGS__)
#define PADDLE_ENFORCE_NE(a, b, ...) PADDLE_ENFORCE((a) != (b), __VA_ARGS__)
#define PADDLE_ENFORCE_LT(a, b, ...) PADDLE_ENFORCE((a) < (b), __VA_ARGS__)
#define PADDLE_ENFORCE_LE(a, b, ...) PADDLE_ENFORCE((a) <= (b), __VA_ARGS__)
#define PADDLE_ENFORCE_GT(a, b, ...) PADDLE_ENFORCE((a) > (b), __VA_ARGS__)
#define PADDLE_ENFORCE_GE(a, b, ...) PADDLE_ENFORCE((a) >= (b), __VA_ARGS__)

#define PRIMITIVE(op, parameters, ...) \
  template <typename T> Tensor op parameters { return recorder::Record(#op, __VA_ARGS__); }
#define UNARY(op) PRIMITIVE(op, (const Tensor& x), x)
#define BINARY(op) PRIMITIVE(op, (const Tensor& x, const Tensor& y), x, y)

// One that is not recorded still compiles, since it may lie on a way that no call takes.
#define LACKING(Result, op)                          \
  template <typename T, typename... Arguments>       \
  Result op(const Arguments&...) {                   \
    recorder::Ask("lacks", #op);                     \
    return {};                                       \
  }

namespace rules {
using recorder::DataLayout, recorder::DataType, recorder::DDim, recorder::IntArray;
using recorder::LazyTensor, recorder::Place, recorder::Scalar, recorder::Tensor;
}  // namespace rules

namespace rules::pir {
// The including file lists these from the table of primitives.
ELEMENTWISE
UNARY(assign) UNARY(shape64) UNARY(shape) UNARY(isnan) UNARY(isinf) UNARY(isfinite)
BINARY(reduce_as)
LACKING(std::vector<Tensor>, split) LACKING(std::vector<Tensor>, split_with_num)
LACKING(Tensor, conj) LACKING(Tensor, real) LACKING(Tensor, imag) LACKING(Tensor, complex)
LACKING(Tensor, as_real) LACKING(Tensor, as_complex) LACKING(Tensor, matmul)
PRIMITIVE(tile, (const Tensor& x, const IntArray& times), x, times)
PRIMITIVE(cumprod, (const Tensor& x, int axis, bool exclusive = false, bool reverse = false),
          x, axis, exclusive, reverse)
PRIMITIVE(cast, (const Tensor& x, DataType dtype), x, dtype)
PRIMITIVE(pow, (const Tensor& x, const Scalar& exponent), x, exponent)
PRIMITIVE(round, (const Tensor& x, int decimals), x, decimals)
PRIMITIVE(where, (const Tensor& test, const Tensor& x, const Tensor& y), test, x, y)
PRIMITIVE(expand, (const Tensor& x, const IntArray& shape), x, shape)
PRIMITIVE(reshape, (const Tensor& x, const IntArray& shape), x, shape)
PRIMITIVE(squeeze, (const Tensor& x, const IntArray& axes = {}), x, axes)
PRIMITIVE(unsqueeze, (const Tensor& x, const IntArray& axes = {}), x, axes)
PRIMITIVE(transpose, (const Tensor& x, const IntArray& order), x, order)
PRIMITIVE(concat, (const std::vector<Tensor>& parts, const Scalar& axis = 0), parts, axis)
PRIMITIVE(max, (const Tensor& x, const IntArray& axes = {}, bool keep = false), x, axes, keep)
PRIMITIVE(min, (const Tensor& x, const IntArray& axes = {}, bool keep = false), x, axes, keep)
PRIMITIVE(prod, (const Tensor& x, const IntArray& axes, bool keep, bool all), x, axes, keep, all)
PRIMITIVE(sum,
          (const Tensor& x, const IntArray& axes = {}, DataType dtype = DataType::UNDEFINED,
           bool keep = false),
          x, axes, dtype, keep)
PRIMITIVE(cumsum,
          (const Tensor& x, const Scalar& axis = -1, bool flat = false, bool exclusive = false,
           bool reverse = false),
          x, axis, flat, exclusive, reverse)
PRIMITIVE(scale,
          (const Tensor& x, const Scalar& factor = 1, const Scalar& bias = 0, bool after = true),
          x, factor, bias, after)
PRIMITIVE(slice,
          (const Tensor& x, const Longs& axes, const IntArray& starts, const IntArray& ends,
           const Longs&, const Longs& dropped),
          x, axes, starts, ends, dropped)
PRIMITIVE(full,
          (const IntArray& shape, const Scalar& value, DataType dtype = DataType::FLOAT32,
           Place = {}),
          shape, value, dtype)

template <typename T>
Tensor full_scalar(const Scalar& value, DataType dtype = DataType::FLOAT32, Place = {}) {
  return full<T>(Longs{}, value, dtype);
}

template <typename T>
void set_output(const Tensor& value, Tensor* out) {
  if (!out) PD_THROW("set_output was given a null pointer: that gradient was not asked for");
  *out = value;
}

template <typename T>
void by_pass(const Tensor& value, Tensor* out) {
  set_output<T>(assign<T>(value), out);
}

namespace backend {
using namespace rules::pir;
using pir::expand, pir::reshape, pir::scale, pir::tile;
BINARY(expand) BINARY(reshape) BINARY(tile)
PRIMITIVE(scale, (const Tensor& x, const Tensor& factor, const Scalar& bias = 0, bool after = true),
          x, factor, bias, after)
template <typename T>
Tensor full_with_tensor(const Tensor& shape, const Scalar& value,
                        DataType dtype = DataType::FLOAT32, Place = {}) {
  return recorder::Record("full", shape, value, dtype);
}
}  // namespace backend
}  // namespace rules::pir

namespace rules::prim {
using namespace pir;
}

#define int64_t recorder::Integer
#define float recorder::Single
#define double recorder::Double
