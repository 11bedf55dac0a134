// target[rows[i]] += values[i], in the order of i: atomics would add in no fixed order.
// `order` sorts the rows, stably. One thread takes one column of all repeats of one row.
template <typename T>
static __device__ void add_rows(T* target, const long long* rows, const long long* order,
                                const T* values, long long count, long long width) {
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  const long long first = thread / width, column = thread % width;
  if (first >= count) return;
  const long long row = rows[order[first]];
  if (first > 0 && rows[order[first - 1]] == row) return;
  T total = target[row * width + column];
  for (long long at = first; at < count && rows[order[at]] == row; ++at) {
    total = total + values[order[at] * width + column];
  }
  target[row * width + column] = total;
}

extern "C" __global__ void add_rows_float32(float* target, const long long* rows,
                                            const long long* order, const float* values,
                                            long long count, long long width) {
  add_rows(target, rows, order, values, count, width);
}

extern "C" __global__ void add_rows_float64(double* target, const long long* rows,
                                            const long long* order, const double* values,
                                            long long count, long long width) {
  add_rows(target, rows, order, values, count, width);
}
