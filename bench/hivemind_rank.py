"""One of two hivemind peers: local steps, averaged in fp16. Relays and NAT traversal are off."""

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
PERIOD = 128  # a round blocks its peers for seconds, so at 32 steps they hardly computed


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


def trial(dht: hivemind.DHT, store: dist.Store, rank: int, workload: str, seed: int, rate: float) -> None:
    recipe = Recipe(WORKLOADS[workload], seed, RANKS, rate=rate)
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id=f"race-{seed}",
        optimizer=recipe.optimizer,
        batch_size_per_step=recipe.job.batch_size,
        target_batch_size=recipe.job.batch_size * RANKS * PERIOD,
        use_local_updates=True,
        delay_state_averaging=True,
        matchmaking_time=1.5,
        averaging_timeout=10.0,
        state_averaging_compression=Float16Compression(),
        tracker_opts={"max_refresh_period": 1.0},
        averager_opts={"request_timeout": 0.5},
    )
    optimizer.tracker.report_local_progress(0, 1)  # a peer with no samples is not announced
    while optimizer.tracker.global_progress.num_peers < RANKS:  # or one runs ahead alone, and the other starts over
        time.sleep(0.1)
    dist.barrier()
    sent, began = Host().bytes_sent(), time.perf_counter()
    # They draw from one supply, since a peer that is left alone with a share waits out every round.
    while (taken := store.add("batches", 1) - 1) < RANKS * recipe.steps:
        next(recipe.losses(recipe.model, taken // RANKS, [taken % RANKS])).backward()
        optimizer.step()
        optimizer.zero_grad()
    own = {"seconds": time.perf_counter() - began, "bytes": Host().bytes_sent() - sent, **recipe.quality()}
    both = [own] * RANKS
    dist.all_gather_object(both, own)
    if rank == 0:  # in its favour: the better model, and the time at which the first peer was done
        totals = {"seconds": min(peer["seconds"] for peer in both), "bytes": sum(peer["bytes"] for peer in both)}
        print(json.dumps(min(both, key=lambda peer: peer["loss"]) | totals), flush=True)
    dist.barrier()
    for child in psutil.Process().children(recursive=True):  # its own shutdown waits for a round that never comes
        child.kill()
    os._exit(0)


def main() -> None:
    rank, address, path, arguments = int(sys.argv[1]), sys.argv[2], sys.argv[3], json.loads(sys.argv[4])
    torch.set_num_threads(1)
    store = dist.FileStore(path, RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    trial(connect(rank, address), store, rank, *arguments)


if __name__ == "__main__":
    main()
