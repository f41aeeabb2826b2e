# @package _global_
workload:
  _target_: ??? # module.Class, imported from the working directory

rules:
  question: What does your own class's step() cost?
