"""Efficient execution of training steps: micro-batching, precision, compilation, CUDA graphs and FSDP."""
