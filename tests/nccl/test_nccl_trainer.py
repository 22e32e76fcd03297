"""The transformers Trainer with FSDP and mixed precision, unchanged, under --auto-resume."""

import pytest
from cards import SHARED_CARDS
from harness import WITH_TRAINER

pytest.importorskip("transformers")

SCRIPT = """
import hashlib, torch, transformers

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 20
    def __getitem__(self, at):
        ids = torch.randint(16, (4,), generator=torch.Generator().manual_seed(at))
        return {"input_ids": ids, "labels": ids}

class Faults(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **kwargs):
        fact = f"{args.output_dir}-failed-at-{state.global_step}"
        strikes = (state.global_step, RANK) in ((1, 1), (4, 0)) and not (FACTS / fact).exists()
        if strikes and args.output_dir.endswith("broken"):
            mark(fact)
            os.kill(os.getpid(), signal.SIGKILL)

def train(output, **settings):
    args = transformers.TrainingArguments(
        output, max_steps=6, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        learning_rate=0.01, logging_steps=3, save_strategy="no", report_to="none",
        disable_tqdm=True, dataloader_pin_memory=False, optim="adamw_torch", **settings,
    )
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0,
        attn_implementation="eager",
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), args, train_dataset=Rows(), callbacks=[Faults()]
    )
    assert trainer.is_fsdp_enabled == ("fsdp" in settings) and args.device.type == "cuda"
    trainer.train()
    trainer.model.state_dict()  # FSDP2 puts its shards back for it.
    own = [p.to_local() if hasattr(p, "to_local") else p for p in trainer.model.parameters()]
    values = [p.detach().float().cpu().tolist() for p in own]
    timed, logs = ("runtime", "second"), trainer.state.log_history
    logs = [{k: str(v) for k, v in row.items() if not k.endswith(timed)} for row in logs]
    return hashlib.sha256(ascii(values).encode()).hexdigest(), logs

def sharded(version):
    return {"fsdp": True, "fsdp_config": {"version": version}}

for name, settings in [
    ("fsdp2", sharded(2) | {"bf16": True}),
    ("fsdp1", sharded(1)),
    ("fp16", {"fp16": True}),
]:
    if name == "fp16":
        os.environ.pop("ACCELERATE_USE_FSDP", None)
    for run in ("whole", "broken"):
        if not (FACTS / f"{name}-{run}{RANK}").exists():
            mark(f"{name}-{run}{RANK}", train(f"{name}-{run}", **settings))
            until(f"{name}-{run}0", f"{name}-{run}1")
"""


@pytest.mark.timeout(600)
def test_a_broken_run_ends_as_an_unbroken_one(jobs):
    job = jobs.run(SHARED_CARDS, SCRIPT, restarts=6, flags=["--auto-resume"], env=WITH_TRAINER)
    for name in ("fsdp2", "fsdp1", "fp16"):
        for rank in (0, 1):
            assert job.fact(f"{name}-broken{rank}") == job.fact(f"{name}-whole{rank}"), name
    assert len(job.ends(0).incidents) == 6
    assert job.err.count("in memory") >= 3 and "cannot resume" not in job.err
