"""Prints the UUID of each GPU in CUDA's order. It is a process of its own, since the driver cannot be unloaded."""

import ctypes
import uuid


def print_uuids() -> None:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise SystemExit("The CUDA driver did not initialize.")
    for ordinal in range(count.value):
        device, raw_uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetUuid(raw_uuid, device)
        print(f"GPU-{uuid.UUID(bytes=raw_uuid.raw)}")


if __name__ == "__main__":
    print_uuids()
