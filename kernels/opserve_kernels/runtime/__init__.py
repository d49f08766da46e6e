"""What every back end runs on: buffers, threads, forks, stopping, and the cache of compiled kernels."""
