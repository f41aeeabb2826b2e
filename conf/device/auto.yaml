type: auto # CUDA, else MPS, else the CPU
index: 0
threads: null # CPU threads; null is torch's own choice
