"""regroup/abort.h, and examples/exchange, which uses it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE_S, REGROUP, ROOT

import regroup

HOST = Path(__file__).with_name("header_host.cpp")
DEVICE = Path(__file__).with_name("header_device.cu")
EXAMPLE = ROOT / "examples" / "exchange"
GXX = ("g++", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread", "-xc++")
NVCC = ("nvcc", "-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror")

needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not on PATH")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
pytestmark = needs_gxx


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)


def build(compiler, source, output, *flags):
    include = f"-I{regroup.get_include()}"
    done = run(*compiler, "-std=c++17", "-O2", include, *flags, source, "-o", output)
    assert (done.returncode, done.stderr) == (0, "")
    return output


@pytest.fixture(scope="module")
def host_program(tmp_path_factory):
    return build(GXX, HOST, tmp_path_factory.mktemp("header") / "host")


@pytest.fixture
def card():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA device")


@pytest.mark.parametrize("case", re.findall(r"^ +CASE\((\w+)\),", HOST.read_text(), re.MULTILINE))
def test_on_the_host(host_program, case):
    done = run(host_program, case)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("regroup::wait_until([] { return true; }, nullptr, 0);", "unused-result"),
        ("regroup::block_wait_until([] { return true; }, nullptr, 0);", "unused-result"),
        ("int64_t wide = 0; regroup::record(&wide, regroup::Wait::ready);", "32-bit integer"),
        ("float real = 0; regroup::record(&real, regroup::Wait::ready);", "32-bit integer"),
    ],
)
def test_misuse_does_not_compile(tmp_path, statement, complaint):
    source = tmp_path / "misuse.cpp"
    source.write_text(f"#include <regroup/abort.h>\nint main() {{ {statement} }}\n")
    done = run(*GXX, "-std=c++17", "-fsyntax-only", f"-I{regroup.get_include()}", source)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_the_example_compiles_for_the_cpu_without_warnings(tmp_path):
    build(GXX, EXAMPLE / "exchange.cu", tmp_path / "exchange.o", "-c")


@needs_nvcc
@pytest.mark.parametrize("source", [EXAMPLE / "exchange.cu", DEVICE], ids=lambda path: path.name)
def test_the_cuda_build_reads_the_clock_and_never_traps(tmp_path, source):
    build(NVCC, source, tmp_path / "kernel.o", "-c", "--keep", f"--keep-dir={tmp_path}")
    [ptx] = [path.read_text() for path in tmp_path.glob("*.ptx")]
    assert "%globaltimer" in ptx
    assert "ld.volatile" in ptx
    assert not re.search(r"\btrap;|%clock|^\s*(atom|red)\.", ptx, re.MULTILINE)


def check_the_example(jobs, *arguments):
    guide = (ROOT / "docs/kernels.md").read_text()
    *flags, example = re.search(r"```sh\nregroup run (.*)", guide)[1].split()
    job = jobs.start(*REGROUP, *flags, ROOT / example, *arguments).ends(0)
    assert (job.incident["kind"], job.incident["rank"]) == ("signal", 2)
    assert sorted(re.findall(r"rank (\d): step 3 was aborted \(outcome 1\)", job.out)) == ["0", "1"]
    assert sorted(re.findall(r"rank (\d): the sums of all 4 steps", job.out)) == ["0", "1", "2"]
    assert list(job.temp.rglob("exchange.so")) == []


def test_the_example_loses_a_peer_and_then_gives_the_right_sums(jobs):
    check_the_example(jobs)


@pytest.mark.gpu
@needs_nvcc
def test_a_block_leaves_together_on_a_card(card, tmp_path):
    done = run(build(NVCC, DEVICE, tmp_path / "device", "-arch=native"))
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@needs_nvcc
def test_the_example_on_a_card(card, jobs):
    check_the_example(jobs, "--cuda")
