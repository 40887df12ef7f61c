template <typename T>
Tensor FullLike(const Tensor& like, const Scalar& value, DataType dtype) {
  if (has_dynamic_shape(like.shape())) {
    return backend::full_with_tensor<T>(shape64<T>(like), value, dtype);
  }
  return full<T>(like.shape(), value, dtype);
}

template <typename T>
Tensor ExpandLike(const Tensor& t, const Tensor& like) {
  if (has_dynamic_shape(like.shape())) {
    return backend::expand<T>(t, shape64<T>(like));
  }
  return t.dims() == like.dims() ? t : expand<T>(t, like.shape());
}

template <typename T>
Tensor ReshapeLike(const Tensor& t, const Tensor& like) {
  if (has_dynamic_shape(like.shape())) {
    return backend::reshape<T>(t, shape64<T>(like));
  }
  return reshape<T>(t, like.shape());
}

// Undoes broadcasting.
template <typename T>
Tensor ReduceLike(const Tensor& t, const Tensor& like) {
  if (has_dynamic_shape(like.shape()) || t.dims() != like.dims()) {
    return reduce_as<T>(t, ConvertToOrig<T>(like, t.dtype()));
  }
  return t;
}

// 0 where the test fails. A product with a mask would let NaN through.
template <typename T>
Tensor KeepWhere(const Tensor& test, const Tensor& t) {
  return where<T>(test, t, FullLike<T>(t, 0, t.dtype()));
}

// Gives a reduction's result the shape that it has with keepdim.
template <typename T>
Tensor KeepDims(const Tensor& t,
                const std::vector<int64_t>& axes,
                int64_t rank) {
  if (t.dims().size() == rank) return t;
  if (has_dynamic_shape(t.shape())) {
    return backend::reshape<T>(t, get_unsqueeze_dims<T>(shape64<T>(t), axes));
  }
  return reshape<T>(t, get_unsqueeze_dims(t, axes));
}

// The dimensions that a rule computes in. A shape has, for each of them, its
// extent or 1. A dynamic one comes from `extent`, or else from `x`.
template <typename T>
class FrameHelper {
 public:
  FrameHelper(const std::vector<int64_t>& dims,
              const std::function<Tensor(int64_t)>& extent)
      : dims_(dims), extent_(extent), known_(dims.size()) {}

  explicit FrameHelper(const Tensor& x)
      : dims_(x.shape()), x_(x), known_(dims_.size()) {}

  Tensor Reshape(const Tensor& t, const std::vector<int64_t>& shape) {
    if (has_dynamic_shape(shape)) {
      return backend::reshape<T>(t, ShapeTensor(shape));
    }
    return reshape<T>(t, shape);
  }

  Tensor Expand(const Tensor& t, const std::vector<int64_t>& shape) {
    if (has_dynamic_shape(shape)) {
      return backend::expand<T>(t, ShapeTensor(shape));
    }
    return t.shape() == shape ? t : expand<T>(t, shape);
  }

  Tensor Gather(const Tensor& t,
                const std::vector<int64_t>& axes,
                const std::vector<int64_t>& merged) {
    if (has_dynamic_shape(dims_, axes)) {
      auto extent = [this](int64_t i) { return Extent(dims_, i); };
      return backend::reshape<T>(
          t, concat<T>(MergedExtents<Tensor>(axes, merged, extent)));
    }
    auto extent = [this](int64_t i) { return dims_[i]; };
    return reshape<T>(t, MergedExtents<int64_t>(axes, merged, extent));
  }

  Tensor Count(const std::vector<int64_t>& axes, DataType dtype) {
    if (has_dynamic_shape(dims_, axes)) {
      Tensor product = Extent(dims_, axes[0]);
      for (size_t i = 1; i < axes.size(); ++i) {
        product = product * Extent(dims_, axes[i]);
      }
      return cast<T>(product, dtype);
    }
    int64_t product = 1;
    for (int64_t i : axes) product *= dims_[i];
    return full_scalar<T>(product, dtype);
  }

 private:
  Tensor Extent(const std::vector<int64_t>& shape, int64_t i) {
    if (shape[i] >= 0) return full<T>({1}, shape[i], DataType::INT64);
    if (known_[i].defined()) return known_[i];
    if (!extent_ && !x_shape_.defined()) x_shape_ = shape64<T>(x_);
    known_[i] = extent_ ? extent_(i) : get_slice<T>(x_shape_, i);
    return known_[i];
  }

  Tensor ShapeTensor(const std::vector<int64_t>& shape) {
    std::vector<Tensor> extents;
    for (size_t i = 0; i < shape.size(); ++i) {
      extents.push_back(Extent(shape, i));
    }
    return concat<T>(extents);
  }

  std::vector<int64_t> dims_;
  std::function<Tensor(int64_t)> extent_;
  Tensor x_, x_shape_;
  std::vector<Tensor> known_;
};
