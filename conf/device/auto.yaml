type: auto # CUDA, else MPS, else the CPU
index: 0
count: 1 # ranks, each a process with a GPU of its own, from index upwards
threads: null # CPU threads; null is torch's own choice, or 1 for each rank
card: null # for an estimate: the GPU that it must fit, such as L4
