num_steps: null # denoising steps; null is the checkpoint's, usually 10
