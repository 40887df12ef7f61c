// Half types are computed in float32.
inline DataType WorkingType(const Tensor& t) {
  if (t.dtype() == DataType::FLOAT16 || t.dtype() == DataType::BFLOAT16) {
    return DataType::FLOAT32;
  }
  return t.dtype();
}

template <typename T>
Tensor CastTo(const Tensor& t, DataType dtype) {
  return t.dtype() == dtype ? t : cast<T>(t, dtype);
}

template <typename T>
Tensor ScalarOf(const Scalar& value, DataType dtype) {
  return full<T>(std::vector<int64_t>{}, value, dtype);
}

template <typename T>
Tensor ExpandTo(const Tensor& t, const std::vector<int64_t>& shape) {
  return t.shape() == shape ? t : expand<T>(t, shape);
}

// Undoes broadcasting, along an empty axis too.
template <typename T>
Tensor ReduceTo(const Tensor& t, const std::vector<int64_t>& shape) {
  const int added = t.dims().size() - static_cast<int>(shape.size());
  std::vector<int64_t> axes;
  for (int i = 0; i < t.dims().size(); ++i) {
    if (i < added || t.dims()[i] != shape[i - added]) axes.push_back(i);
  }
  if (axes.empty()) return t;
  const Tensor total = sum<T>(t, axes, t.dtype(), added == 0);
  const bool fits = total.dims().size() == static_cast<int>(shape.size());
  return fits ? total : reshape<T>(total, shape);
}

// Reshapes to the extents of `axes`; each of `merged` joins the one before.
template <typename T>
Tensor GatherAxes(const Tensor& t,
                  const std::vector<int64_t>& axes,
                  const std::vector<int64_t>& merged,
                  const std::vector<int64_t>& dims) {
  auto extent = [&](int64_t i) { return dims[i]; };
  return reshape<T>(t, MergedExtents<int64_t>(axes, merged, extent));
}

template <typename T>
Tensor CountOf(const std::vector<int64_t>& axes,
               const std::vector<int64_t>& dims,
               DataType dtype) {
  int64_t product = 1;
  for (int64_t i : axes) {
    PADDLE_ENFORCE_GE(
        dims[i],
        0,
        common::errors::Unimplemented("The reduced extents must be static."));
    product *= dims[i];
  }
  return ScalarOf<T>(product, dtype);
}
