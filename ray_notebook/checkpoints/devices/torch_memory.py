"""The memory of torch's tensors on a GPU, and CUDA's random state."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import xxhash

from ray_notebook.checkpoints.devices.memory import BLOCK_BYTES, WORD_TYPES, ArrayDevice, Memory


class TorchDevice(ArrayDevice):
    """A device of torch, such as `cuda:0`."""

    def check(self) -> None:
        """Ask for the state of a stream, which raises once CUDA has had a lasting error."""
        cuda = sys.modules["torch"].cuda
        if self.name.startswith("cuda") and not cuda.is_current_stream_capturing():
            cuda.default_stream(self.name).query()

    def wait(self) -> None:
        """Wait for all streams. On other accelerators, a read waits by itself."""
        cuda = sys.modules["torch"].cuda
        if self.name.startswith("cuda"):
            # Any other call would spoil the graph.
            if cuda.is_current_stream_capturing():
                raise RuntimeError("a CUDA graph is being captured")
            cuda.synchronize(self.name)

    def read_into(self, memory: Memory, start: int, target: memoryview) -> None:
        """Copy straight into `target`."""
        torch = sys.modules["torch"]
        torch.frombuffer(target, dtype=torch.uint8).copy_(self.view(memory, 1, start, (len(target),)))

    def upload(self, data: bytes) -> Memory:
        """Return a new storage that holds `data`."""
        torch = sys.modules["torch"]
        tensor = allocate(len(data), self.name).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        return memory_of(tensor.untyped_storage())

    def view(self, memory: Memory, word_bytes: int, start: int, shape: tuple[int, ...]) -> Any:
        """Return a tensor on the storage. It has a version counter of its own, so autograd does not notice it."""
        torch = sys.modules["torch"]
        empty = torch.empty(0, dtype=getattr(torch, WORD_TYPES[word_bytes]), device=memory.handle.device)
        return empty.set_(memory.handle, start, shape, (*shape[1:], 1))

    def download(self, arrays: list[Any]) -> bytes:
        """Join the tensors on the device, and copy them."""
        torch = sys.modules["torch"]
        joined = torch.cat(arrays).view(torch.uint8)
        data = bytearray(len(joined))
        torch.frombuffer(data, dtype=torch.uint8).copy_(joined)
        return bytes(data)

    def word_bytes(self, memory: Memory) -> int:
        """Return 1 for borrowed memory at an odd address too, since a misaligned read is a lasting CUDA error."""
        return 1 if memory.handle.data_ptr() % 4 else super().word_bytes(memory)


class PinnedMemory(TorchDevice):
    """The host's memory that CUDA's driver has allocated."""

    def wait(self) -> None:
        """Wait for the GPUs, since a copy from one may be under way."""
        for device in devices_in_use():
            device.wait()

    def fingerprints(self, memories: Sequence[Memory]) -> list[list[str]]:
        """Return a checksum of each block, which is the quicker check on the host."""
        views = (memoryview((ctypes.c_char * each.size).from_address(each.handle.data_ptr())) for each in memories)
        return [
            [xxhash.xxh3_128_hexdigest(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)]
            for view in views
        ]


@functools.cache
def _device_named(name: str) -> TorchDevice:
    return PinnedMemory(name) if name == "cpu" else TorchDevice(name)


def device_name(storage: Any) -> str:
    """Return where a storage is, without a call to the device."""
    return str(storage.device)


def allocate(size: int, device: str) -> Any:
    """Return a new tensor of bytes on `device`."""
    torch = sys.modules["torch"]
    return torch.empty(size, dtype=torch.uint8, device=device)


def memory_of(storage: Any) -> Memory:
    """Return the memory of a storage, which all tensors on it share."""
    return Memory(_device_named(device_name(storage)), ("torch", storage._cdata), storage.nbytes(), storage)


def is_available(device: str) -> bool:
    """Say whether this process may have the device. One that is not CUDA's has to be tried."""
    kind, _, index = device.partition(":")
    cuda = sys.modules["torch"].cuda
    return kind != "cuda" or bool(cuda.is_available() and int(index or 0) < cuda.device_count())


def pinned(tensors: list[Any]) -> list[Memory]:
    """Return the memory of those CPU tensors that are pinned, which a copy of the process may not inherit."""
    return [memory_of(each.untyped_storage()) for each in tensors if each.is_pinned()] if _cuda_in_use() else []


def devices_in_use() -> list[TorchDevice]:
    """Return the CUDA devices on which torch has memory. A call to any other would create a context there."""
    cuda = _cuda_in_use()
    indexes = range(cuda.device_count()) if cuda else ()
    return [_device_named(f"cuda:{index}") for index in indexes if cuda.memory_reserved(index)]


def random_states() -> list[list[int]]:
    """Return the state of each CUDA device's generator, or none if CUDA has not been used."""
    cuda = _cuda_in_use()
    return [state.tolist() for state in cuda.get_rng_state_all()] if cuda else []


def set_random_states(states: list[list[int]]) -> None:
    """Give the generators of the devices that are still there their states."""
    torch = sys.modules["torch"]
    if not states:
        # `torch.manual_seed` seeds CUDA too, but only when that is first used. Until then, this call waits too.
        if torch.cuda.device_count():
            torch.cuda.manual_seed_all(torch.initial_seed())
    elif torch.cuda.is_available():
        torch.cuda.init()  # Until then the states would only be queued, and the next save would miss them.
        for index, state in enumerate(states[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.tensor(state, dtype=torch.uint8, device="cpu"), index)


def _cuda_in_use() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None
