"""`Kernels` for CUDA tensors: checks the arguments, and launches the program once."""

from weakref import WeakKeyDictionary

import torch
from triton.runtime import driver

from gradwire.codecs.cuda import arithmetic, program
from gradwire.codecs.cuda.tiles import Tiles, cut
from gradwire.codecs.layout import Layout
from gradwire.codecs.reference import ReferenceKernels

DTYPES = {
    torch.float32: arithmetic.FP32.value,
    torch.float16: arithmetic.FP16.value,
    torch.bfloat16: arithmetic.BF16.value,
}

_Tables = dict[tuple[int, int], torch.Tensor]


class TritonKernels:
    """Works on the current stream of the tensors' device, and never waits for it.

    Other dtypes than those of `DTYPES` have only exact runs, and go to the reference.

    Args:
        device_type: Where tensors must be. Triton's interpreter takes "cpu".
    """

    def __init__(self, device_type: str = "cuda") -> None:
        self._device_type = device_type
        self._reference = ReferenceKernels()
        self._plans: WeakKeyDictionary[Layout, tuple[Tiles, _Tables]] = WeakKeyDictionary()

    def encode(self, values: torch.Tensor, layout: Layout, packet: torch.Tensor) -> None:
        if layout.dtype not in DTYPES:
            return self._reference.encode(values, layout, packet)
        layout.check_values(values)
        layout.check_packet(packet)
        self._launch(program.ENCODE.value, layout, values, packet)

    def decode(self, packet: torch.Tensor, layout: Layout, values: torch.Tensor) -> None:
        if layout.dtype not in DTYPES:
            return self._reference.decode(packet, layout, values)
        layout.check_values(values)
        layout.check_packet(packet)
        self._launch(program.DECODE.value, layout, values, packet)

    def decode_add(self, packet: torch.Tensor, layout: Layout, total: torch.Tensor) -> None:
        if layout.dtype not in DTYPES:
            return self._reference.decode_add(packet, layout, total)
        layout.check_values(total, torch.float32)
        layout.check_packet(packet)
        self._launch(program.DECODE_ADD.value, layout, total, packet)

    def reduce(
        self,
        packets: torch.Tensor,
        position: int,
        values: torch.Tensor,
        layout: Layout,
        divisor: int,
        out: torch.Tensor | None,
    ) -> None:
        if layout.dtype not in DTYPES:
            return self._reference.reduce(packets, position, values, layout, divisor, out)
        layout.check_values(values)
        layout.check_reduce(packets, position, divisor)
        if out is not None:
            layout.check_packet(out)
        op = program.REDUCE if out is None else program.REDUCE_ENCODE
        rows = packets.shape[0]
        numbers = packets.stride(0) // 4, rows, position, divisor
        self._launch(op.value, layout, values, out, packets if rows else None, numbers)

    def _launch(
        self,
        op: int,
        layout: Layout,
        values: torch.Tensor,
        packet: torch.Tensor | None,
        packets: torch.Tensor | None = None,
        numbers: tuple[int, int, int, int] = (0, 0, 0, 1),
    ) -> None:
        if not layout.nbytes:
            return
        device = values.device
        if device.type != self._device_type:
            raise ValueError(f"expected tensors on a {self._device_type} device, got {device}")
        for other in (packet, packets):
            if other is not None and other.device != device:
                raise ValueError(f"the values are on {device}, but a packet is on {other.device}")
        # Triton launches on the current device. The index of the CPU is -1, which selects none.
        with torch.cuda.device(values.get_device()):
            tiles, table = self._plan(layout, values)
            program.program[(len(tiles.table),)](
                table,
                values,
                table if packet is None else packet,  # a stand-in that is not used
                table if packets is None else packets,
                *numbers,
                op,
                DTYPES[layout.dtype],
                tiles.bits,
                tiles.blocks,
                tiles.rotates,
                tiles.aligned,
                **program.OPTIONS,
            )

    def _plan(self, layout: Layout, values: torch.Tensor) -> tuple[Tiles, torch.Tensor]:
        """The tiles of `layout`, and their table on the device of `values`.

        Each stream has its own copy. The stream's order then puts the upload before every launch,
        and every launch before the allocator's next use of that memory, with no event.
        """
        plan = self._plans.get(layout)
        if plan is None:
            plan = self._plans[layout] = cut(layout), {}
        tiles, tables = plan
        index = values.get_device()
        key = index, driver.active.get_current_stream(index) if values.is_cuda else 0
        table = tables.get(key)
        if table is None:
            table = torch.from_numpy(tiles.table).view(torch.uint8)
            if values.is_cuda:  # PyTorch keeps pinned memory until the copy has run
                table = table.pin_memory().to(values.device, non_blocking=True)
            tables[key] = table
        return tiles, table
