"""Lightning's callback on GPUs, with shards and mixed precision."""

from importlib.util import find_spec

import pytest
from cards import SHARED_CARDS, needs_two_cards
from fits import AS_LIGHTNING, FITS, unchanged

ON_GPUS = """
class Scaled(Lit):
    '''One step overflows, which halves the loss scale of float16.'''
    def training_step(self, batch, at):
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.log("scale", scaler.get_scale() if scaler else 1.0)
        return super().training_step(batch, at) * (1e4 if scaler and self.global_step == 1 else 0.1)

def on_gpus(name, strategy, precision, model=Scaled, points=(2, 3), **settings):
    def train(_, *ours):
        how = {"accelerator": "cuda", "strategy": strategy(), "precision": precision}
        if torch.cuda.device_count() < SIZE:
            how["strategy"].parallel_devices, how["devices"] = [DEVICE] * SIZE, 1
        return fit(*ours, model=model, max_epochs=2, **how | settings)
    compare(name, train, points)
"""

SHARDED = """
class Sharded(Scaled):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        for module in (self.net[0], self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

on_gpus("ddp", L.strategies.DDPStrategy, "16-mixed")
on_gpus("fsdp", lambda: L.strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}), "16-mixed")
on_gpus("fsdp2", lambda: L.strategies.ModelParallelStrategy(2, 1), "bf16-mixed", Sharded)
"""

# An epoch has five batches and a step two, so every second epoch begins inside one of the engine's.
DEEPSPEED = """
class ForDeepSpeed(Lit):
    def loss(self, batch):
        return super().loss(batch.to(self.net[0].bias.dtype))

def engines(model):
    return [getattr(p, "ds_tensor", p).tolist() for p in model.parameters()]

for stage, precision in ((2, "bf16-mixed"), (3, "32-true")):
    strategy = lambda: L.strategies.DeepSpeedStrategy(
        stage=stage, allgather_bucket_size=1000, reduce_bucket_size=1000
    )
    on_gpus(f"zero{stage}-", strategy, precision, ForDeepSpeed, (1, 3), result=engines)
"""


def test_shards_and_mixed_precision_resume_exactly(jobs):
    job = jobs.run(SHARED_CARDS, AS_LIGHTNING, FITS, ON_GPUS, SHARDED, restarts=6).ends(0)
    for name in ("ddp", "fsdp"):
        scales = [row["scale"] for _, row in unchanged(job, name)[2] if "scale" in row]
        assert scales[-1] < scales[0], name
    unchanged(job, "fsdp2")


@needs_two_cards
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
def test_deepspeed_resumes_exactly(jobs):
    job = jobs.run(SHARED_CARDS, AS_LIGHTNING, FITS, ON_GPUS, DEEPSPEED, restarts=4).ends(0)
    unchanged(job, "zero2-"), unchanged(job, "zero3-")
