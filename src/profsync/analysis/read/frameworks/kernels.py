"""What the names of device work, and of the host's calls around it, mean: CUDA's, ROCm's, NCCL's and XLA's."""

from __future__ import annotations

import re
from enum import IntEnum, auto

from profsync.trace.model import Activity, Name


class Purpose(IntEnum):
    """What an event is for. On a device, whatever is for none of these computes."""

    OTHER = 0
    COLLECTIVE = auto()  # Ranks exchange data, and wait for each other to do so.
    COPY = auto()
    CONTAINER = auto()  # XLA's loops and calls, which only hold other ops.
    LAUNCH = auto()
    SYNC = auto()  # A call that can block until the device has caught up.
    INPUT = auto()  # The loop fetches its next batch.


_COLLECTIVE_KERNEL = re.compile(
    r"(nccl|rccl|msccl|hccl|oneccl|nvshmem)\w*kernel|cross_device_reduce|deep_ep::|quickreduce"
    r"|::(internode|intranode)(_ll)?::\w*(dispatch|combine)"
    r"|(?<![a-z])all[_-]?(reduce|gather)|reduce[_-]?scatter|all[_-]?(to|2)[_-]?all|collective-(permute|broadcast)"
    r"|async-collective",
    re.IGNORECASE,
)
_COPY = re.compile(r"Mem(cpy|set)|MEM(CPY|SET)|(copy-(start|done)|infeed|outfeed)(\.\d+)?$")
_XLA_PEER = re.compile(r"(send|recv)(-done)?(\.\d+)?$")
_XLA_CONTAINER = re.compile(r"(while|conditional|call)(\.\d+)?$")
_LAUNCH = re.compile(r"(cuda|cu|hip)\w*(Launch(Cooperative)?Kernel|GraphLaunch)")
_SYNC = re.compile(r"(cuda|cu|hip)((Device|Stream|Event|Ctx|Thread)Synchronize|Memcpy)")
# On a GPU, `nccl:all_reduce` is only the launch of a kernel, but these backends do the work inside their span.
_HOST_COLLECTIVE = re.compile(r"(gloo|mpi|ucc):[a-z_]+$")
_INPUT = re.compile(
    r"enumerate\(DataLoader\)|enumerate\(DataPipe\)|(.*:)?IteratorGetNext(AsOptional|Sync)?(Op::DoCompute)?$"
    r"|(.*:)?MultiDeviceIteratorGetNextFromShard$"
    r"|(?i:\W*(data[ _-]?load(er|ing)?|(load|get|next|fetch|read)[ _-]?(next[ _-]?)?(batch|data))\W*$)"
    r"|.*\.(train|val)_dataloader_next$"
)


def device_purpose(name: Name) -> Purpose:
    if name.activity in (Activity.COPY, Activity.MEMSET) or _COPY.match(name.shown):
        return Purpose.COPY
    if _XLA_CONTAINER.match(name.shown):
        return Purpose.CONTAINER
    if name.shown.startswith("triton_"):  # torch.compile names a kernel after the ops around it too.
        return Purpose.OTHER
    # A kernel's parameters, and an XLA op's operands, can name a collective that it is no part of.
    own = f"{name.shown.replace('(anonymous namespace)', '').partition('(')[0]} {name.stats.get('hlo_category', '')!s}"
    return Purpose.COLLECTIVE if _COLLECTIVE_KERNEL.search(own) or _XLA_PEER.match(name.shown) else Purpose.OTHER


_ON_HOST = re.compile(
    "|".join(
        f"(?P<{purpose.name}>{pattern.pattern})"
        for purpose, pattern in (
            (Purpose.LAUNCH, _LAUNCH),
            (Purpose.SYNC, _SYNC),
            (Purpose.COLLECTIVE, _HOST_COLLECTIVE),
            (Purpose.INPUT, _INPUT),
        )
    )
)


def host_purpose(text: str) -> Purpose:
    match = _ON_HOST.match(text)
    return Purpose[match.lastgroup] if match and match.lastgroup else Purpose.OTHER
