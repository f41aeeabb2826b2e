batch_size: 48 # samples per update
dedup: true # the language model reuses camera 0's tower output; false encodes the image again
freeze_lm: false
freeze_vision: true
accumulate: 1 # micro-batches that the batch is split into
