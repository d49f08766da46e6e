"""This benchmark measures what Ray Serve adds to an SDK round trip. Run it with `make bench-ray`."""

import argparse
import functools

import numpy as np

import opserve_kernels
from harness.ray_cluster import running_cluster
from harness.server import running_server
from harness.timing import interleaved, print_header, processor, table_row
from opserve_client import Client

CASES = {"8 KB": ((1, 2, 32, 32), 301), "3 MB": ((1, 64, 112, 112), 31), "51 MB": ((16, 64, 112, 112), 7)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="timed calls for every size")
    rounds = parser.parse_args().rounds
    with (
        running_cluster("replicas=1", "cpus=1") as cluster,
        running_server("--threads", 1) as server,
        Client(server.url) as direct,
        Client(cluster.url) as on_ray,
    ):
        columns = ["input", "opserve serve, ms", "Ray Serve, ms", "ratio"]
        print_header(f"maxpool2d, k3 s2 p1, with indices, one thread, on {processor()}", columns)
        for label, (shape, usual_rounds) in CASES.items():
            arguments = np.random.default_rng(0).standard_normal(shape, np.float32), 3, 2, 1
            right = opserve_kernels.max_pool2d(*arguments, return_indices=True)
            calls = {
                name: functools.partial(client.max_pool2d, *arguments, return_indices=True)
                for name, client in (("direct", direct), ("ray", on_ray))
            }
            for call in calls.values():
                np.testing.assert_equal(call(), right)
            seconds = interleaved(calls, rounds or usual_rounds)
            times = [f"{1e3 * seconds[name]:.2f}" for name in calls]
            print(table_row([label, *times, f"{seconds['ray'] / seconds['direct']:.1f}x"]), flush=True)


if __name__ == "__main__":
    main()
