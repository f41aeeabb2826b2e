_target_: mlp.build
width: 512
