"""What `self.log` and torchmetrics have gathered of the epoch so far."""

from typing import Any

import torch

from regroup.torch_compat import metrics

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_LATEST = {"metrics": "_callback_metrics", "logged": "_logged_metrics"}
_LATEST |= {"shown": "_progress_bar_metrics"}


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        # The sums of entries that cannot be made anew, until the script logs them again.
        self._sums: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        self.add_saved_sums()
        entries, sums = {}, dict(self._sums)
        for key, each in self._results.items():
            if each.has_reset:
                continue
            if each.meta.sync.group is None and (each.is_tensor or each.meta.metric_attribute):
                entries[key] = _entry_of(each)
            elif each.is_tensor and each.meta.on_epoch:
                sums[key] = each.value, getattr(each, "cumulated_batch_size", None)
        connector = self._trainer._logger_connector
        return {
            **{key: dict(getattr(connector, name)) for key, name in _LATEST.items()},
            "entries": entries,
            "sums": sums,
            "torchmetrics": metrics.states_of(self._objects()),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for key, name in _LATEST.items():
            getattr(self._trainer._logger_connector, name).update(saved.get(key, {}))
        metrics.load(self._objects(), saved.get("torchmetrics", {}))

    def resume_epoch(self, saved: dict[str, Any], batch: int) -> None:
        """In place of what the hooks that have run a second time have logged."""
        self._results.clear()
        self._sums = dict(saved["sums"])
        for key, entry in saved.get("entries", {}).items():
            self._make(key, entry)
        if batch and "entries" in saved:  # An epoch's first batch would clear them.
            self._trainer._logger_connector._first_loop_iter = False

    def add_saved_sums(self) -> None:
        for key in self._sums.keys() & self._results.keys():
            (value, count), metric = self._sums.pop(key), self._results[key]
            value = value.to(metric.value.device)
            if metric.meta.is_max_reduction or metric.meta.is_min_reduction:
                metric.value = metric.meta.reduce_fx(value, metric.value)
            else:
                metric.value = value + metric.value
            if count is not None:
                metric.cumulated_batch_size = metric.cumulated_batch_size + int(count)

    def end_epoch(self) -> None:
        self.add_saved_sums()
        self._sums.clear()

    def _make(self, key: str, entry: dict[str, Any]) -> None:
        options, values = entry["options"], entry["values"]
        if "value" in values:
            value = values["value"]
        else:
            value = self._trainer.lightning_module.get_submodule(options["metric_attribute"])
        reduce = self._trainer.strategy.reduce
        self._results.log(value=value, batch_size=1, sync_dist_fn=reduce, **options)
        self._results[key].meta.sync.should = entry["syncs"]  # Only now, or that was a collective.
        for name, saved in values.items():
            setattr(self._results[key], name, saved)

    def _objects(self) -> dict[str, Any]:
        """Those of the module, and of the callbacks' attributes."""
        roots = {"": self._trainer.lightning_module}
        for each in self._trainer.callbacks:
            held = ((n, x) for n, x in vars(each).items() if isinstance(x, torch.nn.Module))
            roots |= {f"{each.state_key}.{name}": module for name, module in held}
        seen: set[torch.nn.Module] = set()
        modules = (pair for at, root in roots.items() for pair in root.named_modules(seen, at))
        return metrics.among(modules)


def _entry_of(result: Any) -> dict[str, Any]:
    meta = result.meta
    options = {name: getattr(meta, name) for name in ("fx", "name", "metric_attribute", *_OPTIONS)}
    options |= {"reduce_fx": meta.reduce_fx.__name__, "rank_zero_only": meta.sync.rank_zero_only}
    names = ("value", "cumulated_batch_size") if result.is_tensor else ()
    found = {name: getattr(result, name, None) for name in ("_forward_cache", *names)}
    values = {name: x.detach() for name, x in found.items() if isinstance(x, torch.Tensor)}
    return {"options": options, "values": values, "syncs": meta.sync.should}
