// Sets the device's flag if an index is out of range, unless an earlier check has set it.
// `report` is pinned memory of the host, which gets the check's number and one of the bad indices.
extern "C" __global__ void check_range(long long* fault, long long report, const long long* indices,
                                       long long count, long long low, long long high,
                                       long long ignored, long long number) {
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= count) return;
  const long long index = indices[at];
  if ((low <= index && index < high) || index == ignored || *fault != 0) return;
  *fault = number;
  ((long long*)report)[0] = number;
  ((long long*)report)[1] = index;
}
