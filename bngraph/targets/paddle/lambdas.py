"""The local helpers that an emitted rule may define. Each follows those that it uses."""

import textwrap

_OVER = """
    // {name} would take an empty list for all axes.
    auto {name}_over = [&](const Tensor& t, const std::vector<int64_t>& axes) {{
      return axes.empty() ? t : {name}<T>(t, axes, {arguments});
    }};
"""

_SHARED = {
    "reorder": """
        // Transposes a tensor that has the axes `from`.
        auto reorder = [&](const Tensor& t,
                           const std::vector<int64_t>& from,
                           const std::vector<int64_t>& to) {
          std::vector<int> order;
          for (int64_t i : to) {
            order.push_back(std::find(from.begin(), from.end(), i) - from.begin());
          }
          return transpose<T>(gather(t, from, {}), order);
        };
    """,
    "select": """
        // where does not broadcast.
        auto select = [&](const Tensor& test,
                          const Tensor& if_true,
                          const Tensor& if_false,
                          const std::vector<int64_t>& shape) {
          return where<T>(broadcast(test, shape),
                          broadcast(if_true, shape),
                          broadcast(if_false, shape));
        };
    """,
    "sum_over": _OVER.format(name="sum", arguments="dtype, true"),
    "prod_over": _OVER.format(name="prod", arguments="true, false"),
    "max_over": _OVER.format(name="max", arguments="true"),
}

_GATHER = """
    // Reshapes to the extents of `axes`; each of `merged` joins the one before.
    auto gather = [&](const Tensor& t,
                      const std::vector<int64_t>& axes,
                      const std::vector<int64_t>& merged) {
"""

_PIR = {
    "whole": """
        auto whole = [&](const Tensor& t) {
          return has_dynamic_shape($like.shape())
                     ? backend::expand<T>(t, shape64<T>($like))
                     : expand<T>(t, $like.shape());
        };
    """,
    "summed_to": """
        auto summed_to = [&](const Tensor& t, const Tensor& to) {
          return has_dynamic_shape(to.shape()) || t.dims() != to.dims()
                     ? reduce_as<T>(t, ConvertToMT<T>(to))
                     : t;
        };
    """,
    "shape_tensor": """
        auto shape_tensor = [&](const std::vector<int64_t>& shape) {
          std::vector<Tensor> extents;
          for (int64_t i = 0; i < rank; ++i) {
            extents.push_back(shape[i] < 0 ? extent(i)
                                           : full<T>({1}, shape[i], DataType::INT64));
          }
          return concat<T>(extents);
        };
    """,
    "spread": """
        auto spread = [&](const Tensor& t, const std::vector<int64_t>& shape) {
          return has_dynamic_shape(shape)
                     ? backend::reshape<T>(ConvertToMT<T>(t), shape_tensor(shape))
                     : reshape<T>(ConvertToMT<T>(t), shape);
        };
    """,
    "broadcast": """
        auto broadcast = [&](const Tensor& t, const std::vector<int64_t>& shape) {
          if (has_dynamic_shape(shape)) {
            return backend::expand<T>(t, shape_tensor(shape));
          }
          return t.shape() == shape ? t : expand<T>(t, shape);
        };
    """,
    "like": """
        auto like = [&](const Tensor& t, const Tensor& to) {
          return has_dynamic_shape(to.shape())
                     ? backend::reshape<T>(t, shape64<T>(to))
                     : reshape<T>(t, to.shape());
        };
    """,
    "count_of": """
        auto count_of = [&](const std::vector<int64_t>& axes) {
          if (has_dynamic_shape(dims, axes)) {
            Tensor product = extent(axes[0]);
            for (size_t i = 1; i < axes.size(); ++i) {
              product = product * extent(axes[i]);
            }
            return cast<T>(product, dtype);
          }
          int64_t product = 1;
          for (int64_t i : axes) product *= dims[i];
          return full_scalar<T>(product, dtype);
        };
    """,
    "gather": _GATHER
    + """\
      std::vector<int64_t> shape;
      std::vector<Tensor> extents;
      const bool is_dynamic = has_dynamic_shape(dims, axes);
      for (int64_t i : axes) {
        const bool joins = std::count(merged.begin(), merged.end(), i) > 0;
        if (is_dynamic) {
          const Tensor length =
              dims[i] < 0 ? extent(i) : full<T>({1}, dims[i], DataType::INT64);
          if (joins) {
            extents.back() = extents.back() * length;
          } else {
            extents.push_back(length);
          }
        } else if (joins) {
          shape.back() *= dims[i];
        } else {
          shape.push_back(dims[i]);
        }
      }
      return is_dynamic ? backend::reshape<T>(t, concat<T>(extents))
                        : reshape<T>(t, shape);
    };
    """,
    **_SHARED,
}

_PRIM = {
    "whole": """
        auto whole = [&](const Tensor& t) { return expand<T>(t, $like.shape()); };
    """,
    "summed_to": """
        auto summed_to = [&](const Tensor& t, const Tensor& to) {
          if (t.dims() == to.dims()) return t;
          auto axes = common::vectorize(get_reduce_dims_from_out(t.dims(), to.dims()));
          return reshape<T>(sum<T>(t, axes, t.dtype(), true), to.shape());
        };
    """,
    "scalar": """
        auto scalar = [&](const Scalar& t) {
          return full<T>(std::vector<int64_t>{}, t, dtype);
        };
    """,
    "spread": """
        auto spread = [&](const Tensor& t, const std::vector<int64_t>& shape) {
          const bool is_mask = t.dtype() == DataType::BOOL;
          return reshape<T>(is_mask ? t : as_type(t, dtype), shape);
        };
    """,
    "broadcast": """
        auto broadcast = [&](const Tensor& t, const std::vector<int64_t>& shape) {
          return t.shape() == shape ? t : expand<T>(t, shape);
        };
    """,
    "count_of": """
        auto count_of = [&](const std::vector<int64_t>& axes) {
          int64_t product = 1;
          for (int64_t i : axes) {
            PADDLE_ENFORCE_GE(dims[i],
                              0,
                              common::errors::Unimplemented(
                                  "The reduced extents must be static."));
            product *= dims[i];
          }
          return scalar(product);
        };
    """,
    "gather": _GATHER
    + """\
      std::vector<int64_t> shape;
      for (int64_t i : axes) {
        if (std::count(merged.begin(), merged.end(), i) > 0) {
          shape.back() *= dims[i];
        } else {
          shape.push_back(dims[i]);
        }
      }
      return reshape<T>(t, shape);
    };
    """,
    **_SHARED,
}

AS_TYPE = [
    "auto as_type = [](const Tensor& t, DataType to) {",
    "  return t.dtype() == to ? t : cast<T>(t, to);",
    "};",
]


def lambdas(api: str, like: str) -> dict[str, list[str]]:
    """`like` is a tensor that has the first input's shape."""
    texts = _PIR if api == "pir" else _PRIM
    return {
        name: textwrap.dedent(text).replace("$like", like).strip("\n ").splitlines()
        for name, text in texts.items()
    }
