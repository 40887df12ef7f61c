// The axes that an attribute lists, in order. An empty list means all.
inline std::vector<int64_t> ListedAxes(int64_t rank,
                                       const IntArray& listed,
                                       bool all) {
  std::vector<int64_t> axes;
  for (int64_t i = 0; i < rank; ++i) {
    bool is_listed = all || listed.size() == 0;
    for (int64_t axis : listed.GetData()) {
      is_listed = is_listed || axis == i || axis + rank == i;
    }
    if (is_listed) axes.push_back(i);
  }
  return axes;
}

inline std::vector<int64_t> OtherAxes(int64_t rank,
                                      const std::vector<int64_t>& axes) {
  std::vector<int64_t> others;
  for (int64_t i = 0; i < rank; ++i) {
    if (std::count(axes.begin(), axes.end(), i) == 0) others.push_back(i);
  }
  return others;
}

inline std::vector<int64_t> WithOnesAt(std::vector<int64_t> shape,
                                       const std::vector<int64_t>& axes) {
  for (int64_t i : axes) shape[i] = 1;
  return shape;
}

// What transposes a tensor that has the axes `from` to have them as in `to`.
inline std::vector<int> Permutation(const std::vector<int64_t>& from,
                                    const std::vector<int64_t>& to) {
  std::vector<int> order;
  for (int64_t i : to) {
    order.push_back(std::find(from.begin(), from.end(), i) - from.begin());
  }
  return order;
}

// The extents of `axes`, where each of `merged` joins the one before.
template <typename Extent, typename Function>
std::vector<Extent> MergedExtents(const std::vector<int64_t>& axes,
                                  const std::vector<int64_t>& merged,
                                  Function extent) {
  std::vector<Extent> extents;
  for (int64_t i : axes) {
    if (std::count(merged.begin(), merged.end(), i) > 0) {
      extents.back() = extents.back() * extent(i);
    } else {
      extents.push_back(extent(i));
    }
  }
  return extents;
}

// Makes a vector broadcast along one axis, even one of dynamic extent.
template <typename T>
Tensor AlongAxis(const Tensor& t, int64_t axis, int64_t rank) {
  std::vector<int64_t> shape(rank, 1);
  shape[axis] = -1;
  return reshape<T>(t, shape);
}

// The primitives would take an empty list for all axes.
template <typename T>
Tensor SumOver(const Tensor& t, const std::vector<int64_t>& axes) {
  return axes.empty() ? t : sum<T>(t, axes, t.dtype(), true);
}

template <typename T>
Tensor ProdOver(const Tensor& t, const std::vector<int64_t>& axes) {
  return axes.empty() ? t : prod<T>(t, axes, true, false);
}

template <typename T>
Tensor MaxOver(const Tensor& t, const std::vector<int64_t>& axes) {
  return axes.empty() ? t : max<T>(t, axes, true);
}
