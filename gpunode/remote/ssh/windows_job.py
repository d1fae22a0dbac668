"""Puts a process into a job of Windows, which ends it and its children when we are gone."""

import ctypes
import struct
import sys
from ctypes.wintypes import HANDLE

assert sys.platform == "win32"

_KILL_ON_JOB_CLOSE = 0x2000
_EXTENDED_LIMITS = 9
_SET_QUOTA_AND_TERMINATE = 0x0101

_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = HANDLE


class Job:
    """Does nothing where Windows refuses the job, so the caller also ends the process itself."""

    def __init__(self, pid: int) -> None:
        self._handle = HANDLE(_kernel.CreateJobObjectW(None, None))
        # This is JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two 64-bit times.
        limits = ctypes.create_string_buffer(struct.calcsize("qqINNINII6Q4N"))
        struct.pack_into("I", limits, 16, _KILL_ON_JOB_CLOSE)
        _kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, limits, len(limits))
        process = HANDLE(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        _kernel.AssignProcessToJobObject(self._handle, process)
        _kernel.CloseHandle(process)

    def end(self) -> None:
        _kernel.TerminateJobObject(self._handle, 1)

    def close(self) -> None:
        handle, self._handle = self._handle, HANDLE()
        _kernel.CloseHandle(handle)
