"""`streams`: two uses of the same bytes, one of them a write, that nothing orders.

The order of work on a GPU is decided by the host's calls alone, so no race need be lost to be
found. `order.py` and `memory.py` are the model, and need no torch. `listener.py` feeds it with ops
and collectives, and `device.py` with what the job asks of CUDA.
"""
