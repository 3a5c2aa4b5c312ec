"""torchrun ends every rank as soon as one fails. So a part with a failed shard exits only after the others."""

import os
import time
from contextlib import suppress
from datetime import timedelta

from wdsproc.terminal import warn

_SECONDS_TO_CONNECT, _SECONDS_BETWEEN_LOOKS = 30, 0.5


def leave_together(output: str, has_failed: bool) -> None:
    """Count this part as ended, in the store that torchrun keeps for its ranks. Elsewhere this does nothing."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

    host, port, n_ranks = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), int(os.environ["WORLD_SIZE"])
    counter = f"wdsproc/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{output}"
    with suppress(DistError):  # The store ends with the first node, and then there is no way left to wait.
        store = TCPStore(host, port, timeout=timedelta(seconds=_SECONDS_TO_CONNECT))
        if store.add(counter, 1) < n_ranks and has_failed:
            warn("This part has failed shards. It waits for the other parts, which torchrun would otherwise end.")
            while store.add(counter, 0) < n_ranks:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
