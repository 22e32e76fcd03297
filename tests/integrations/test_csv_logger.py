"""A CSVLogger's rows come through a fault that falls while it writes."""

import csv

import pytest
from harness import needs_trainer

from regroup.integrations.fit.loggers import Table


@needs_trainer
def test_a_fault_while_the_file_is_rewritten_for_a_new_column(tmp_path, monkeypatch):
    from lightning.pytorch.loggers import CSVLogger

    def interrupt(_):
        raise InterruptedError

    def begin(saved):
        table = Table(CSVLogger(tmp_path), setattr)
        table.begin(saved, is_over=False)
        return table

    saved = None
    for step, column in enumerate("abc"):
        table = begin(saved)
        table.logger.log_metrics({"a": 1}, step), table.state_dict()
        table.logger.log_metrics({column: 2}, step)
        saved = table.state_dict()
        table.logger.log_metrics({"lost": 3}, step)
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(csv.DictWriter, "writeheader", interrupt)
            table.logger.save()
    with (begin(saved).folder / "metrics.csv").open() as file:
        rows = [{key: x for key, x in row.items() if x} for row in csv.DictReader(file)]
    assert rows == [
        {key: x, "step": str(step)}
        for step, column in enumerate("abc")
        for key, x in (("a", "1"), (column, "2"))
    ]
