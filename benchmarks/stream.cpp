// The memory traffic of an fp32 Adam step with next to no arithmetic: four arrays read, three of them
// written.
#include "cpu/job.h"

namespace halfstep {

struct StreamArgs {
  float* arrays[4];
  i64 chunk_elements;
};

HS_KERNEL(stream, StreamArgs) {
  float* const arrays[4] = {args.arrays[0], args.arrays[1], args.arrays[2], args.arrays[3]};
  const i64 end = (item + 1) * args.chunk_elements;
  for (i64 i = item * args.chunk_elements; i < end; i += kLanes) {
    const Real x = read<Real>(arrays[0] + i);
    HS_UNROLL
    for (int n = 1; n < 4; ++n) write(arrays[n] + i, read<Real>(arrays[n] + i) + x);
  }
}

}  // namespace halfstep
