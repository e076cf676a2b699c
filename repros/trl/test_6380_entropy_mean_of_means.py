"""GRPO logs a wrong mean entropy when the ranks' completions differ in length.

Cause: each rank takes the mean over its own tokens, and those means are averaged without weights.
The KL divergence and the clip ratios are logged in the same way.
"""

import pytest
import torch

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(trl=">=0.23")]


def check_logged_entropy(folder, lengths):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    # The model counts down to 1, which ends a completion. So the prompt "9 4" gets three tokens.
    digits = Tokenizer(models.WordLevel({str(digit): digit for digit in range(10)}))
    digits.pre_tokenizer = pre_tokenizers.Whitespace()
    count_down = [[[digit + 1, digit], 100.0] for digit in range(1, 9)]
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=10, n_embd=8, n_layer=1, n_head=1, initializer_range=1.0)
    model = GPT2LMHeadModel(config).eval()

    entropies = []
    for length in lengths:
        logits = model(torch.tensor([[9, *range(length + 1, 1, -1)]])).logits[0, 1:]
        entropies += torch.distributions.Categorical(logits=logits).entropy().tolist()

    arguments = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        max_steps=1,
        logging_steps=1,
        per_device_train_batch_size=2,
        num_generations=2,
        generation_kwargs={"sequence_bias": count_down},
        disable_dropout=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=arguments,
        train_dataset=Dataset.from_dict({"prompt": [f"9 {length + 1}" for length in lengths]}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=digits, eos_token="1"),
    )
    trainer.train()
    logged = trainer.state.log_history[0]["entropy"]
    assert logged == pytest.approx(sum(entropies) / len(entropies), rel=1e-3)


@pytest.mark.repro(
    "https://github.com/huggingface/trl/pull/6380",
    expect="wrong-result",
    fixed_in={"trl": "1.9.0"},
)
def test_different_lengths(process_group, shared_tmp_path):
    check_logged_entropy(shared_tmp_path, lengths=[1, 7])


@pytest.mark.control
def test_equal_lengths(process_group, shared_tmp_path):
    check_logged_entropy(shared_tmp_path, lengths=[7, 7])
