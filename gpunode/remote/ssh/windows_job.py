"""Puts a process into a job of Windows, which ends it and its children when we are gone."""

import ctypes
import struct
import sys
from ctypes.wintypes import HANDLE

_KILL_ON_JOB_CLOSE = 0x2000
_EXTENDED_LIMITS = 9
_SET_QUOTA_AND_TERMINATE = 0x0101


class Job:
    """Does nothing where Windows refuses the job, so the caller also ends the process itself."""

    _kernel: ctypes.CDLL
    _handle: HANDLE

    def __init__(self, pid: int) -> None:
        if sys.platform != "win32":
            raise OSError("only Windows has jobs")
        kernel = self._kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = HANDLE
        self._handle = HANDLE(kernel.CreateJobObjectW(None, None))
        # This is JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two 64-bit times.
        limits = ctypes.create_string_buffer(struct.calcsize("qqINNINII6Q4N"))
        struct.pack_into("I", limits, 16, _KILL_ON_JOB_CLOSE)
        kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, limits, len(limits))
        process = HANDLE(kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        kernel.AssignProcessToJobObject(self._handle, process)
        kernel.CloseHandle(process)

    def end(self) -> None:
        self._kernel.TerminateJobObject(self._handle, 1)

    def close(self) -> None:
        handle, self._handle = self._handle, HANDLE()
        self._kernel.CloseHandle(handle)
