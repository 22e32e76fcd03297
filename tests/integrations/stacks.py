"""Scripts for the real libraries. Each function trains, and returns all that a user could compare.

`meet(step)` is called inside each forward pass; a test's own part of the script defines it.
"""

LIBRARIES = """
import hashlib, random, torch, torch.distributed as dist
import accelerate, lightning, transformers
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

def digest(model):
    assert dist.get_world_size() == 2
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in whole)).hexdigest()

def net():
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 4))

class Noisy(torch.utils.data.Dataset):
    '''Five batches of two for each rank: three steps an epoch, of which the last is short.'''
    def __init__(self, noise=1):
        self.rows = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
        self.noise = noise
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, at):
        return self.rows[at] + self.noise * (torch.rand(()) + random.random())

def tokens(rows):
    ids = (torch.stack(rows) * 7).long() % 16
    return {"input_ids": ids, "labels": ids}

def with_trainer(*callbacks, data=None, **settings):
    settings = dict(
        output_dir="out", use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True,
        num_train_epochs=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        learning_rate=0.01, warmup_steps=2, logging_steps=2, eval_strategy="epoch",
        eval_on_start=True, remove_unused_columns=False, dataloader_pin_memory=False,
    ) | settings
    args = transformers.TrainingArguments(**settings)
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(
        model, args, tokens, data or Noisy(), data or Noisy(), callbacks=list(callbacks)
    )
    def hook(*_):
        if model.training:
            meet(trainer.state.global_step)
    model.register_forward_hook(hook)
    trainer.train()
    assert args.world_size == 2
    timed, rows = ("runtime", "second"), trainer.state.log_history
    logs = [{k: v for k, v in row.items() if not k.endswith(timed)} for row in rows]
    return digest(model), trainer.state.global_step, logs

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()
    def on_after_batch_transfer(self, batch, _):
        return batch + torch.rand(())
    def training_step(self, batch):
        loss = (self.net(batch) - batch).square().mean()
        meet(self.global_step)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss
    def validation_step(self, batch):
        self.log("val", (self.net(batch) - batch).square().mean(), sync_dist=True)
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        steps = self.trainer.estimated_stepping_batches
        by_step = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]

class Log(lightning.pytorch.loggers.Logger, lightning.Callback):
    '''A logger whose rows are a callback's state.'''
    name, version = "log", 0
    def __init__(self):
        self.rows = []
    def log_hyperparams(self, params):
        pass
    def log_metrics(self, metrics, step):
        self.rows.append([step, metrics])
    def state_dict(self):
        return {"rows": self.rows}
    def load_state_dict(self, state):
        self.rows = state["rows"]

def with_lightning(*callbacks, data=None, model=Lit, loader={}, **settings):
    lightning.seed_everything(0, verbose=False)
    log, model = Log(), model()
    settings = dict(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, accumulate_grad_batches=2,
        logger=log, log_every_n_steps=2, enable_checkpointing=False, enable_model_summary=False,
    ) | settings
    trainer = lightning.Trainer(callbacks=[log, *callbacks], **settings)
    training = DataLoader(data or Noisy(), 2, **{"shuffle": True} | loader)
    trainer.fit(model, training, DataLoader(data or Noisy(), 10, **loader))
    assert trainer.world_size == 2
    return digest(model), trainer.global_step, trainer.current_epoch, log.rows

def with_accelerate(resilient=False):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerate.utils.set_seed(0)
    model, data = net(), Noisy()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    if resilient:
        batches = regroup.Batches(DataLoader(data, 2, sampler=DistributedSampler(data)))
        state = regroup.State(model=model, optimizer=optimizer, schedule=schedule, batches=batches)
        steps = state.steps(9, every=1)
    else:
        loader = accelerator.prepare(DataLoader(data, 2, shuffle=True))
        batches, steps = (batch for _ in range(4) for batch in loader), range(9)
    for step in steps:
        for _ in range(2):
            with accelerator.accumulate(model):
                batch = next(batches)
                loss = (model(batch) - batch).square().mean()
                meet(step)
                accelerator.backward(loss)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
    assert accelerator.num_processes == 2
    return digest(model)

def with_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    fabric.seed_everything(0, verbose=False)
    model = net()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    for step, batch in enumerate(fabric.setup_dataloaders(DataLoader(Noisy(), 2, shuffle=True))):
        loss = (model(batch) - batch).square().mean()
        meet(step)
        fabric.backward(loss)
        optimizer.step(), optimizer.zero_grad()
    assert fabric.world_size == 2
    return digest(model)

def with_fsdp2():
    from torch.distributed.fsdp import fully_shard
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = fully_shard(net(), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step, batch in enumerate(DataLoader(Noisy(0), 2, sampler=DistributedSampler(Noisy()))):
        loss = (model(batch) - batch).square().mean()
        meet(step)
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
    return digest(model)

# Accelerate comes first, since its result depends on the state that a Trainer leaves behind.
STACKS = {
    "accelerate": with_accelerate, "trainer": with_trainer, "lightning": with_lightning,
    "fabric": with_fabric, "fsdp2": with_fsdp2,
}
def meet(step):
    pass
"""
