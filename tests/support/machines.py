"""Described machines, as inventory files."""

import json

GIB = 2**30


def gpu(index, name="NVIDIA H100 80GB HBM3", capability="9.0", gib=79, peers=(), **more):
    return {
        "index": index,
        "uuid": uuid(index),
        "name": name,
        "capability": capability,
        "memory_bytes": gib * GIB,
        "compute_mode": "default",
        "nvlink_peers": [peer for peer in peers if peer != index],
        "p2p_peers": [peer for peer in peers if peer != index],
        **more,
    }


def uuid(index):
    return f"GPU-{index}{index}aa0000-0000-4000-8000-00000000000{index}"


EIGHT_H100 = [gpu(index, peers=range(8)) for index in range(8)]
ONE_4090 = [gpu(0, "NVIDIA GeForce RTX 4090", "8.9", 24)]
MIXED = [
    gpu(0, "Tesla T4", "7.5", 15),
    gpu(1, "NVIDIA A100-SXM4-40GB", "8.0", 40, peers=[3]),
    gpu(2, "Tesla T4", "7.5", 15, compute_mode="exclusive-process"),
    gpu(3, "NVIDIA A100-SXM4-40GB", "8.0", 40, peers=[1]),
]


def simulate(project, gpus, **variables):
    """The environment of a run on this machine."""
    path = project.folder / "machine.json"
    path.write_text(json.dumps({"driver": "550.127.08", "cuda_driver": "12.4", "gpus": gpus}))
    hidden = {"CUDA_VISIBLE_DEVICES": None, "CUDAREPRO_LEASE": None}
    return {"CUDAREPRO_INVENTORY": path, **hidden, **variables}
