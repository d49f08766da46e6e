template <class Parameter> Parameter parameter_of(void (*)(Parameter));
using Parameter = decltype(parameter_of(run));

// Runs the listed blocks, one thread at a time, in the listed orders.
extern "C" __attribute__((visibility("default"))) int launch(
    const void* argument, Address argument_bytes, const Allocation* live, unsigned grid_width,
    const Address* blocks, Address block_count, const Address* threads, unsigned thread_count) {
  if (argument_bytes != sizeof(Parameter)) return INVALID_VALUE;
  allocations = live, status = SUCCESS, gridDim.x = grid_width, blockDim.x = thread_count;
  for (Address block = 0; block < block_count; block++) {
    blockIdx = {unsigned(blocks[block] % grid_width), unsigned(blocks[block] / grid_width)};
    for (unsigned thread = 0; thread < thread_count; thread++) {
      threadIdx.x = threads[thread];
      run(*static_cast<const Parameter*>(argument));
    }
  }
  return status;
}
