"""Seeded programs, run under PyTorch's allocator and under vramp. See `python -m differential -h`."""
