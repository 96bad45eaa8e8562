"""A stand-in for libnvidia-ml.so. The real `pynvml` runs on top of it, so its calls are checked too."""

import ctypes
import sys
from dataclasses import dataclass, field

GB = 10**9
SUCCESS, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED, GPU_IS_LOST = 0, 3, 6, 7, 9, 15


@dataclass
class Gpu:
    uuid: str
    free: int
    total: int = 80 * GB
    mig: bool | None = None
    memory_status: int = SUCCESS
    processes: dict[int, int] = field(default_factory=dict)


class Driver:
    def __init__(self):
        self.gpus = []
        self.init_status = SUCCESS
        self.sessions = 0

    def install(self, monkeypatch):
        """`pynvml` remembers its library, so each test imports a copy of its own."""
        monkeypatch.setitem(sys.modules, "pynvml", None)
        del sys.modules["pynvml"]
        import pynvml

        monkeypatch.setattr(pynvml, "CDLL", lambda name: self)
        return self

    def nvmlInitWithFlags(self, flags):
        self.sessions += self.init_status == SUCCESS
        return self.init_status

    def nvmlShutdown(self):
        self.sessions -= 1
        return SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        return _store(count, ctypes.c_uint, len(self.gpus))

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        return _store(handle, ctypes.c_size_t, index.value + 1)

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        for index, gpu in enumerate(self.gpus):
            if gpu.uuid.encode() == uuid.value:
                return _store(handle, ctypes.c_size_t, index + 1)
        return NOT_FOUND

    def nvmlDeviceGetUUID(self, handle, text, size):
        text.value = self._gpu(handle).uuid.encode()
        return SUCCESS

    def nvmlDeviceGetName(self, handle, text, size):
        text.value = b"NVIDIA A100"
        return SUCCESS

    def nvmlDeviceGetMigMode(self, handle, current, pending):
        mig = self._gpu(handle).mig
        return NOT_SUPPORTED if mig is None else _store(current, ctypes.c_uint, int(mig))

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        gpu = self._gpu(handle)
        _store(memory, ctypes.c_ulonglong, gpu.total, gpu.free, gpu.total - gpu.free)
        return gpu.memory_status

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, processes):
        listed = self._gpu(handle).processes
        _store(count, ctypes.c_uint, len(listed))
        if processes is None:
            return INSUFFICIENT_SIZE if listed else SUCCESS
        for entry, (pid, used) in zip(processes, listed.items(), strict=False):
            entry.pid, entry.usedGpuMemory = pid, used
        return SUCCESS

    def nvmlDeviceGetGraphicsRunningProcesses_v3(self, handle, count, processes):
        return SUCCESS

    def nvmlSystemGetProcessName(self, pid, text, size):
        text.value = b"python"
        return SUCCESS if pid.value == 1 else NOT_FOUND

    def _gpu(self, handle):
        return self.gpus[ctypes.cast(handle, ctypes.c_void_p).value - 1]


def _store(reference, kind, *values):
    target = ctypes.cast(reference, ctypes.POINTER(kind))
    for index, value in enumerate(values):
        target[index] = value
    return SUCCESS
