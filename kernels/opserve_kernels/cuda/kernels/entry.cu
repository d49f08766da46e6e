// Every kernel's text ends with this: each point of the launch's `threads` does the kernel's `work`.

extern "C" __global__ void run(const Arguments args) {
  const Int block = BITS == 32 ? blockIdx.x : Int(blockIdx.y) * gridDim.x + blockIdx.x;
  const Int number = block * blockDim.x + threadIdx.x;
#ifndef TILED
  const bool CHANNELS_LAST = args.threads.channels_last;
#endif
  if (number < Int(args.threads.count)) work(args, args.threads.locate(number, CHANNELS_LAST));
}
