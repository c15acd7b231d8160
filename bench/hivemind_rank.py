"""One of two hivemind peers: local steps, averaged in the background in fp16. Relays and NAT traversal are off."""

import json
import os
import sys
import time

import hivemind
import psutil
import torch
import torch.distributed as dist
from hivemind.compression import Float16Compression

from network import Host
from workloads import WORKLOADS, Recipe

RANKS = 2
PERIOD = 32


def connect(rank: int, address: str) -> hivemind.DHT:
    closed_off = {
        "use_relay": False,
        "use_auto_relay": False,
        "auto_nat": False,
        "nat_port_map": False,
        "use_ipfs": False,
    }
    options = {"start": True, "host_maddrs": [f"/ip4/{address}/tcp/0"], **closed_off}
    first = hivemind.DHT(**options) if rank == 0 else None
    peers = [[str(peer) for peer in first.get_visible_maddrs()] if first else None]
    dist.broadcast_object_list(peers)
    return first or hivemind.DHT(initial_peers=peers[0], **options)


def trial(dht: hivemind.DHT, rank: int, workload: str, seed: int) -> None:
    recipe = Recipe(WORKLOADS[workload], seed, RANKS)
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id=f"race-{seed}",
        optimizer=recipe.optimizer,
        batch_size_per_step=recipe.job.batch_size,
        target_batch_size=recipe.job.batch_size * RANKS * PERIOD,
        use_local_updates=True,
        delay_state_averaging=True,
        matchmaking_time=1.5,
        averaging_timeout=20.0,
        state_averaging_compression=Float16Compression(),
        averager_opts={"request_timeout": 0.5},
    )
    dist.barrier()
    sent, began = Host().bytes_sent(), time.perf_counter()
    for step in range(recipe.steps):
        next(recipe.losses(recipe.model, step, [rank])).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    seconds, sent_by_both = time.perf_counter() - began, torch.tensor(Host().bytes_sent() - sent)
    dist.all_reduce(sent_by_both)
    result = {"seconds": seconds, "bytes": int(sent_by_both), "rounds": optimizer.local_epoch, **recipe.quality()}
    if rank == 0:
        print(json.dumps(result), flush=True)
    dist.barrier()
    for child in psutil.Process().children(recursive=True):  # its own shutdown waits for a round that never comes
        child.kill()
    os._exit(0)


def main() -> None:
    rank, address, store, (workload, seed) = int(sys.argv[1]), sys.argv[2], sys.argv[3], json.loads(sys.argv[4])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    trial(connect(rank, address), rank, workload, seed)


if __name__ == "__main__":
    main()
