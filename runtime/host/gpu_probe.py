"""Asks one backend's driver for its devices, and prints them as JSON.

It runs as a process of its own, since a broken driver can crash or hang, and needs only the standard library.
"""

import ctypes
import json
import struct
import sys
from collections.abc import Iterator

Found = Iterator[tuple[str, int, str, int]]
"""Each device's name, memory in bytes, kind and driver version."""

DISCRETE, INTEGRATED, SOFTWARE = "discrete", "integrated", "software"
MARK = "dspark devices: "
"""Starts the answer, as a driver may print too."""
LIBRARIES = {
    "vulkan": ("libvulkan.so.1", "vulkan-1.dll", "libvulkan.1.dylib"),
    "cuda": ("libcuda.so.1", "nvcuda.dll"),
    "hip": ("libamdhip64.so", "/opt/rocm/lib/libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"),
}


def load(backend: str) -> ctypes.CDLL | None:
    for name in LIBRARIES[backend]:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="replace")


def _vulkan(library: ctypes.CDLL) -> Found:
    # The offsets are those of VkInstanceCreateInfo, VkPhysicalDeviceProperties and VkPhysicalDeviceMemoryProperties.
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(64)
    handles = (ctypes.c_void_p * count.value)()
    if library.vkCreateInstance(struct.pack("I60x", 1), None, ctypes.byref(instance)):
        return
    if library.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
        return
    for handle in map(ctypes.c_void_p, handles[: count.value]):
        properties, memory = ctypes.create_string_buffer(1024), ctypes.create_string_buffer(520)
        library.vkGetPhysicalDeviceProperties(handle, properties)
        library.vkGetPhysicalDeviceMemoryProperties(handle, memory)
        (kind,), (n_heaps,) = struct.unpack_from("I", properties, 16), struct.unpack_from("I", memory, 260)
        heaps = list(struct.iter_unpack("QI4x", memory.raw[264:]))[:n_heaps]
        size = sum(size for size, flags in heaps if flags & 1 or kind != 2)
        (version,) = struct.unpack_from("I", properties, 4)
        yield _text(properties.raw[20:]), size, {1: INTEGRATED, 2: DISCRETE}.get(kind, SOFTWARE), version


def _cuda_or_hip(library: ctypes.CDLL, prefix: str, memory_call: str, integrated_attribute: int) -> Found:
    calls = ("Init", "DriverGetVersion", "DeviceGetName", memory_call, "DeviceGetAttribute")
    start, get_version, get_name, get_memory, get_attribute = (getattr(library, prefix + call) for call in calls)
    get_count = library.cuDeviceGetCount if prefix == "cu" else library.hipGetDeviceCount
    count, version = ctypes.c_int(), ctypes.c_int()
    if start(0) or get_count(ctypes.byref(count)) or get_version(ctypes.byref(version)):
        return
    for device in range(count.value):
        name, size, is_integrated = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_int()
        get_name(name, len(name), device)
        get_memory(ctypes.byref(size), device)
        get_attribute(ctypes.byref(is_integrated), integrated_attribute, device)
        yield _text(name.raw), size.value, INTEGRATED if is_integrated.value else DISCRETE, version.value


def _devices(backend: str, library: ctypes.CDLL) -> Found:
    if backend == "cuda":
        return _cuda_or_hip(library, "cu", "DeviceTotalMem_v2", 18)
    if backend == "hip":
        return _cuda_or_hip(library, "hip", "DeviceTotalMem", 16)
    return _vulkan(library)


if __name__ == "__main__":
    driver = load(sys.argv[1])
    print(MARK + json.dumps(list(_devices(sys.argv[1], driver)) if driver else []))
