n_latent: 5 # D: latent steps before the answer
window: null # W: feedback links that gradient crosses; null is full BPTT
batch_size: 128 # graphs per step
