"""Two trainer actors in one world, and an actor that has started a server. Its argument is a fault."""

import ctypes
import http.client
import os
import subprocess
import sys
import tempfile

import ray

SERVER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "faulty_server.py")


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, rank, store):
        import torch.distributed as dist

        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        self.rank = rank

    async def ping(self):
        """With this, Ray runs all methods in another thread than the main one, as for verl."""

    def step(self, fault):
        import torch.distributed as dist

        if (fault, self.rank) == ("raises", 1):
            raise ValueError("the rollout has no reward")  # raises
        if (fault, self.rank) == ("segfaults", 1):
            ctypes.string_at(0)  # segfaults
        if (fault, self.rank) != ("skips", 1):
            dist.barrier()  # skips


@ray.remote(num_cpus=0)
class Engine:
    def generate(self):
        server = subprocess.Popen([sys.executable, SERVER], stdout=subprocess.PIPE)
        connection = http.client.HTTPConnection("127.0.0.1", int(server.stdout.readline()))
        connection.request("GET", "/segfault")
        connection.getresponse()


def main(fault):
    if fault == "server_segfaults":
        engine = Engine.remote()
        ray.get(engine.generate.remote())
    with tempfile.TemporaryDirectory() as folder:
        trainers = [Trainer.remote(rank, f"{folder}/store") for rank in range(2)]
        for its_fault in (None, fault):
            ray.get([trainer.step.remote(its_fault) for trainer in trainers])


if __name__ == "__main__":
    ray.init()
    main(sys.argv[1])
