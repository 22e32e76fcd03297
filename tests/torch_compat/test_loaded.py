"""The probe reaches torch_compat's modules as attributes, so something else has to load them."""

import sys


def test_the_probe_imports_no_torch_and_finds_its_modules_once_the_script_has(jobs):
    script = """
    from regroup import torch_compat
    from regroup.torch_compat.notes import notes
    from regroup.worker.monitor import probe
    assert "torch" not in sys.modules and not notes.hooked
    import torch
    assert notes.hooked
    for name in ("cuda", "device_groups", "device_waits", "groups", "spoiled", "waits"):
        assert getattr(torch_compat, name) is sys.modules[f"regroup.torch_compat.{name}"]
    """
    jobs.start(sys.executable, jobs.script(script)).ends(0)
