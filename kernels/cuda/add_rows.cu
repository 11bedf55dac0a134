// target[rows[i]] += values[i], in a fixed order, which atomics would not keep. The host defines
// the type Item. A key is a row, above `shift` bits of i, so no two are equal.
typedef long long i64;

constexpr int FAN = 8;     // how many sorted runs a pass merges
constexpr int CHUNK = 64;  // repeats of a row are summed ahead, so many at a time

static __device__ i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// One pass of a merge sort: a key's place is the number of smaller keys in its group of runs.
// The first pass, whose runs have one item, reads rows. A negative row sorts first.
extern "C" __global__ void merge_keys(i64* merged, const i64* given, i64 count, i64 run,
                                      i64 shift) {
  const i64 at = thread_number();
  if (at >= count) return;
  const auto key = [=](i64 i) { return run == 1 ? given[i] * (i64(1) << shift) + i : given[i]; };
  const i64 own = key(at), first = at - at % (run * FAN);
  i64 place = first;
  for (i64 start = first; start < first + run * FAN && start < count; start += run) {
    i64 low = start, high = start + run < count ? start + run : count;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (key(middle) < own) low = middle + 1; else high = middle;
    }
    place += low - start;
  }
  merged[place] = own;
}

static __device__ i64 position(i64 key, i64 shift) { return key & ((i64(1) << shift) - 1); }

// A thread sums one column of one chunk of sorted keys, if they all have the same row.
extern "C" __global__ void sum_chunks(i64 sums, const i64* keys, i64 values, i64 count, i64 width,
                                      i64 shift) {
  const i64 thread = thread_number(), first = thread / width * CHUNK, column = thread % width;
  if (first + CHUNK > count || keys[first] >> shift != keys[first + CHUNK - 1] >> shift) return;
  Item total = 0;
#pragma unroll 8
  for (int k = 0; k < CHUNK; ++k) {
    total = total + ((const Item*)values)[position(keys[first + k], shift) * width + column];
  }
  ((Item*)sums)[thread] = total;
}

// Adds one column of a row's repeats to `total`, from its first key on, and returns where they end.
static __device__ i64 add_repeats(Item& total, i64 at, i64 column, i64 sums, const i64* keys,
                                  i64 values, i64 count, i64 width, i64 shift) {
  const i64 row = keys[at] >> shift;
  while (at < count && keys[at] >> shift == row) {
    if (at % CHUNK == 0 && at + CHUNK <= count && keys[at + CHUNK - 1] >> shift == row) {
      total = total + ((const Item*)sums)[at / CHUNK * width + column];
      at += CHUNK;
    } else {
      total = total + ((const Item*)values)[position(keys[at], shift) * width + column];
      at += 1;
    }
  }
  return at;
}

// The thread of a row's first key adds one column of all the row's repeats.
extern "C" __global__ void add_rows(i64 target, i64 sums, const i64* keys, i64 values, i64 count,
                                    i64 width, i64 shift) {
  const i64 thread = thread_number(), first = thread / width, column = thread % width;
  if (first >= count) return;
  const i64 row = keys[first] >> shift;
  if (row < 0 || (first > 0 && keys[first - 1] >> shift == row)) return;
  Item* const item = (Item*)target + row * width + column;
  Item total = *item;
  add_repeats(total, first, column, sums, keys, values, count, width, shift);
  *item = total;
}

// The same sums, each at the place of its row's last key. Other places get `size` and zeros.
extern "C" __global__ void sum_rows(i64 named, i64 target, i64 size, i64 padding, i64 sums,
                                    const i64* keys, i64 values, i64 count, i64 width, i64 shift) {
  const i64 thread = thread_number(), at = thread / width, column = thread % width;
  if (at >= count) return;
  const i64 row = keys[at] >> shift;
  const bool kept = row != size && row != padding;
  const bool has_sum = kept && (at + 1 == count || keys[at + 1] >> shift != row);
  if (column == 0) ((i64*)named)[at] = has_sum ? row : size;
  if (!has_sum) ((Item*)target)[thread] = 0;
  if (!kept || (at > 0 && keys[at - 1] >> shift == row)) return;
  Item total = 0;
  const i64 end = add_repeats(total, at, column, sums, keys, values, count, width, shift);
  ((Item*)target)[(end - 1) * width + column] = total;
}
