# The weights themselves in fp16. Skipped with an optimizer.
weights: fp16
autocast: fp16
tf32: true
