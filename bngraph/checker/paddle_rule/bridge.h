// Calls a rule of any signature from Python: as a custom operator on eager tensors, or on PIR
// values. The including file defines BNGRAPH_OPERATOR, a name of its own, and Functions().
#pragma once

#include <Python.h>

#include <deque>
#include <sstream>

#include "paddle/phi/api/ext/op_meta_info.h"
#include "primitives.h"

#include "helpers.h"

namespace paddle_flags {
extern std::string FLAGS_tensor_operants_mode;
}

namespace paddle::pybind {
pir::Value CastPyArg2Value(PyObject*, const std::string&, size_t, bool);
PyObject* ToPyObject(const pir::Value&);
}  // namespace paddle::pybind

namespace bridge {
using paddle::Tensor;

// A call's arguments, which the rule's parameters take in turn, each by its type.
struct Call {
  std::deque<Tensor> tensors;          // undefined where an optional one is absent
  std::deque<std::string> attributes;  // as text; an output's is "1" if it is wanted
  std::deque<Tensor> results;

  template <typename Item>
  static Item Next(std::deque<Item>* queue) {
    if (queue->empty()) PD_THROW("the rule takes more arguments than it was given");
    Item item = queue->front();
    queue->pop_front();
    return item;
  }

  template <typename Type>
  Type Take() {
    if constexpr (std::is_same_v<Type, Tensor>) {
      return Next(&tensors);
    } else if constexpr (std::is_same_v<Type, paddle::optional<Tensor>>) {
      const Tensor tensor = Next(&tensors);
      return tensor.defined() ? Type(tensor) : Type();
    } else if constexpr (std::is_same_v<Type, Tensor*>) {
      Tensor* slot = &results.emplace_back();
      return Take<bool>() ? slot : nullptr;
    } else if constexpr (std::is_same_v<Type, std::string>) {
      return Next(&attributes);
    } else if constexpr (std::is_arithmetic_v<Type> || std::is_same_v<Type, rules::Scalar>) {
      return static_cast<Type>(std::stod(Next(&attributes)));
    } else {
      std::istringstream numbers(Next(&attributes));
      Longs list;
      for (int64_t number; numbers >> number;) list.push_back(number);
      if constexpr (std::is_same_v<Type, rules::IntArray>) return list;
      else return Type(list.begin(), list.end());
    }
  }

  template <typename Result, typename... Parameters>
  void Run(Result (*rule)(Parameters...)) {
    // Braces evaluate from left to right.
    std::tuple<std::decay_t<Parameters>...> arguments{Take<std::decay_t<Parameters>>()...};
    if constexpr (std::is_void_v<Result>) {
      std::apply(rule, arguments);
    } else if constexpr (std::is_same_v<Result, Tensor>) {
      results = {std::apply(rule, arguments)};
    } else {
      std::apply([&](auto... each) { results = {each...}; }, std::apply(rule, arguments));
    }
  }
};

struct Function {
  void (*eager)(Call*);
  void (*lazy)(Call*);
};

template <auto rule>
void Invoke(Call* call) {
  call->Run(rule);
}

static std::vector<Function> Functions();

// A custom operator has a fixed number of outputs. Those left unset come back as empty int8.
constexpr int kOutputs = 24;

static std::vector<std::string> OutputNames() {
  std::vector<std::string> names;
  for (int i = 0; i < kOutputs; ++i) names.push_back("result" + std::to_string(i));
  return names;
}

static std::vector<Tensor> RunEagerly(const std::vector<Tensor>& tensors, int function,
                                      const std::vector<std::string>& attributes) {
  Call call{{}, {attributes.begin(), attributes.end()}, {}};
  for (const Tensor& tensor : tensors) {
    call.tensors.push_back(tensor.dtype() == phi::DataType::INT8 ? Tensor() : tensor);
  }
  Functions().at(function).eager(&call);
  call.results.resize(kOutputs);
  for (Tensor& result : call.results) {
    if (!result.defined()) result = rules::api::empty(Longs{0}, phi::DataType::INT8);
  }
  return {call.results.begin(), call.results.end()};
}

static PyObject* Trace(int function, PyObject* values, PyObject* attributes) {
  Call call;
  for (Py_ssize_t i = 0; i < PyList_Size(values); ++i) {
    PyObject* value = PyList_GetItem(values, i);
    Tensor& tensor = call.tensors.emplace_back();
    if (value == Py_None) continue;
    const pir::Value cast = paddle::pybind::CastPyArg2Value(value, "rule", i, false);
    tensor.set_impl(std::make_shared<rules::LazyTensor>(cast));
  }
  for (Py_ssize_t i = 0; i < PyList_Size(attributes); ++i) {
    call.attributes.push_back(PyUnicode_AsUTF8(PyList_GetItem(attributes, i)));
  }
  // This flag decides whether + - * / compute or append operations.
  paddle_flags::FLAGS_tensor_operants_mode = "static";
  Functions().at(function).lazy(&call);
  PyObject* results = PyList_New(call.results.size());
  for (size_t i = 0; i < call.results.size(); ++i) {
    const auto* made = static_cast<rules::LazyTensor*>(call.results[i].impl().get());
    PyList_SetItem(results, i, made ? paddle::pybind::ToPyObject(made->value) : Py_NewRef(Py_None));
  }
  return results;
}
}  // namespace bridge

extern "C" __attribute__((visibility("default"))) PyObject* bngraph_trace(
    int function, PyObject* values, PyObject* attributes) {
  try {
    return bridge::Trace(function, values, attributes);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

// The indirection expands the name before PD_BUILD_OP quotes it.
#define BUILD_OPERATOR(name) PD_BUILD_OP(name)
BUILD_OPERATOR(BNGRAPH_OPERATOR)
    .Inputs({paddle::Vec("tensors")})
    .Outputs(bridge::OutputNames())
    .Attrs({"function: int", "attributes: std::vector<std::string>"})
    .SetKernelFn(PD_KERNEL(bridge::RunEagerly));
