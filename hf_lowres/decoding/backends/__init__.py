"""The PyTorch decoder: a static cache, token selection on the device, and CUDA graph replay."""
