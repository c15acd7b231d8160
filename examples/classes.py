"""A server and two nodes as threads of one process, with both callbacks. One of the nodes compresses.

python examples/classes.py
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from gradwire import CentralServer, TrainingNode

VOCABULARY = 50


def counting(start: int, length: int = 12) -> dict[str, Tensor]:
    tokens = torch.arange(start, start + length + 1) % VOCABULARY
    return {"input_ids": tokens[:-1], "labels": tokens[1:], "attention_mask": torch.ones(length, dtype=torch.long)}


def show_loss(loss: float, batch_id: str) -> None:
    print(f"{batch_id}: loss {loss:.3f}")


def show_network(
    sent: int, received: int, compression_seconds: float, network_seconds: float, original: int, compressed: int
) -> None:
    print(f"sent {sent} B, received {received} B; {original} B of gradients went as {compressed} B")


def main(port: int = 5555) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY))
    dataset = [counting(start) for start in range(160)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    server = CentralServer(model, dataset, port=port, optimizer=optimizer, epochs=4, min_workers=2)
    nodes = [
        TrainingNode(model, ("localhost", port), collect_metrics=True, compress_gradients=compress)
        for compress in (False, True)
    ]
    with ThreadPoolExecutor() as threads:
        training = [threads.submit(node.train, show_loss, show_network) for node in nodes]
        try:
            summary = server.start()
        finally:
            for node in nodes:  # or they would wait for a server that could not start
                node.stop()
        for finished in training:
            finished.result()
    print(f"After 7 comes {int(model(torch.tensor([7])).argmax())}. Saved in {summary['folder']}")
    return model


if __name__ == "__main__":
    main()
