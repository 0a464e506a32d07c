"""Sends small, large and stitched tensors to a child, which writes to them and answers with its own."""

import torch
import torch.multiprocessing

MIB = 1 << 20


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def set_end(tensor, value):
    tensor[-4:].copy_(torch.full((4,), value, dtype=torch.uint8))
    return tensor


def child(parent):
    tensors = parent.recv()
    assert [it[-4:].tolist() for it in tensors] == [[index] * 4 for index in range(len(tensors))]
    for tensor in tensors:
        set_end(tensor, 9)
    del tensors, tensor
    parent.send(set_end(empty(3 * MIB), 7))
    parent.recv()
    torch.cuda.ipc_collect()


if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=child, args=(theirs,))
    process.start()
    theirs.close()
    spacers = [empty(32 * MIB) for _ in range(6)]
    del spacers[::2]
    sent = [set_end(empty(size), index) for index, size in enumerate([90 * MIB, 8, 700, 5 * MIB])]
    ours.send(sent)
    answer = ours.recv()
    assert [it[-4:].tolist() for it in [*sent, answer]] == [[9] * 4] * 4 + [[7] * 4]
    del answer, sent, spacers
    ours.send("done")
    process.join()
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    assert (process.exitcode, torch.cuda.memory_reserved()) == (0, 0)
    print("shared")
