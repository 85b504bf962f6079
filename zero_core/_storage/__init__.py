"""Flat layout, device and CPU memory, and CUDA streams. It knows no parameter and talks to no other rank."""
