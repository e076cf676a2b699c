"""GRPO with top_entropy_quantile hangs when all of one rank's completions are masked.

Cause: get_high_entropy_mask returns early on a rank that has no token left, and so skips the
gathers of the others. gloo aborts where NCCL hangs. The file is also the script for torchrun.
"""

import sys

import pytest

pytestmark = pytest.mark.versions(trl=">=0.23")

WORDS = {"please": 0, "<eos>": 1, "stop": 2, "continue": 3}


def train(folder, prompts):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    words = Tokenizer(models.WordLevel(WORDS))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    # The model ends its completion after "stop", and otherwise runs on until it is truncated.
    bias = [[[WORDS["continue"]], 50.0], [[WORDS["stop"], WORDS["<eos>"]], 100.0]]
    arguments = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=4,
        generation_kwargs={"sequence_bias": bias},
        mask_truncated_completions=True,
        top_entropy_quantile=0.2,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        GPT2LMHeadModel(GPT2Config(vocab_size=len(WORDS), n_embd=8, n_layer=1, n_head=1)),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=arguments,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>"),
    )
    assert trainer.train().global_step == 1


def run_job(job, folder, prompts):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job.run([*torchrun, __file__, str(folder), *prompts], stall=30)


@pytest.mark.repro(
    "https://github.com/huggingface/trl/pull/4041",
    expect="crash",
    match="EnforceNotMet",
    fixed_in={"trl": "0.24.0"},
)
def test_one_rank_is_truncated(job, tmp_path):
    run_job(job, tmp_path, ["please stop", "please continue"])


@pytest.mark.control
def test_no_rank_is_truncated(job, tmp_path):
    run_job(job, tmp_path, ["please stop", "please stop"])


if __name__ == "__main__":
    train(folder=sys.argv[1], prompts=sys.argv[2:])
