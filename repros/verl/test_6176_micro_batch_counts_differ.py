"""With dynamic batch sizes, the worker that has more tokens waits for ever in FSDP's all-gather.

Cause: the actor gives prepare_dynamic_batch no group, so the ranks do not agree on a number of
micro-batches. The fix is https://github.com/verl-project/verl/pull/5591, but the next release
dropped this actor. The file is also the job: a Ray driver with a worker group of two.
"""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.versions(verl=">=0.7.1,<0.8", ray=">=2.41")

# Ray listens on every interface and asks for a cloud's metadata, so it gets a network of its own.
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
WIDTH = 8


class Model(torch.nn.Embedding):
    def forward(self, input_ids, **_):
        return SimpleNamespace(logits=super().forward(input_ids))


def drive(lengths):
    import ray
    from torch.distributed.fsdp import fully_shard
    from verl import DataProto
    from verl.single_controller.base import Worker
    from verl.single_controller.base.decorator import Dispatch, register
    from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

    @ray.remote
    class Policy(Worker):
        @register(Dispatch.DP_COMPUTE_PROTO)
        def log_probs(self, batch):
            from verl.workers.actor import DataParallelPPOActor
            from verl.workers.config import FSDPActorConfig

            torch.distributed.init_process_group("gloo")
            mesh = torch.distributed.init_device_mesh("cpu", (2,))
            model = fully_shard(Model(2, 2), mesh=mesh, reshard_after_forward=True)
            config = FSDPActorConfig(rollout_n=1, use_dynamic_bsz=True, use_torch_compile=False)
            return DataProto.from_dict(DataParallelPPOActor(config, model).compute_log_prob(batch))

    ray.init(address="local", num_cpus=2, include_dashboard=False)
    pool = RayResourcePool([2], use_gpu=False, max_colocate_count=1)
    workers = RayWorkerGroup(pool, RayClassWithInitArgs(Policy), use_gpu=False)

    mask = (torch.arange(WIDTH) < torch.tensor(lengths)[:, None]).long()
    tensors = dict.fromkeys(["input_ids", "attention_mask", "position_ids"], mask)
    batch = DataProto.from_dict({**tensors, "responses": mask[:, -1:]})
    batch.meta_info.update(
        use_dynamic_bsz=True, max_token_len=WIDTH, micro_batch_size=None, temperature=1.0
    )
    assert len(workers.log_probs(batch)) == len(lengths)
    ray.shutdown()


def run_job(job, lengths):
    if subprocess.run([*ONLY_LOOPBACK, "true"]).returncode != 0:
        pytest.skip("needs `ip`, and permission to make a network namespace")
    job.run([*ONLY_LOOPBACK, sys.executable, __file__, *map(str, lengths)], stall=20)


@pytest.mark.repro(
    "https://github.com/verl-project/verl/issues/6176", expect="hang", match="all_gather"
)
def test_long_sequences_on_one_worker(job):
    run_job(job, lengths=[8, 8, 2, 2])


@pytest.mark.control
def test_long_sequences_on_both(job):
    run_job(job, lengths=[8, 2, 8, 2])


if __name__ == "__main__":
    drive([int(word) for word in sys.argv[1:]])
