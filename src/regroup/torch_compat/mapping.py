"""Letting a device read a page of host memory."""

import ctypes
import mmap

import torch

_PORTABLE_AND_MAPPED = 1 | 2
_ALREADY_REGISTERED = 712


def device_address(page: int, device: torch.device | str | int) -> int:
    """Through the driver, because torch does not wrap the call that gives the device's pointer."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return page
    if device.type != "cuda" or not torch.cuda.is_available() or torch.version.hip:
        raise RuntimeError(
            f"the abort flag cannot be mapped to {device}: that needs an NVIDIA GPU that torch can"
            " use. For host code, take the flag's `address`"
        )
    driver = ctypes.CDLL("libcuda.so.1")
    host, mapped = ctypes.c_void_p(page), ctypes.c_uint64()
    with torch.cuda.device(device):
        torch.cuda.mem_get_info()  # Makes its context current here, and waits for no kernel.
        size = ctypes.c_size_t(mmap.PAGESIZE)
        status = driver.cuMemHostRegister_v2(host, size, _PORTABLE_AND_MAPPED)
        if status in (0, _ALREADY_REGISTERED):
            status = driver.cuMemHostGetDevicePointer_v2(ctypes.byref(mapped), host, 0)
    if status:
        raise RuntimeError(f"{device} cannot map the abort flag: CUDA driver error {status}")
    return mapped.value
