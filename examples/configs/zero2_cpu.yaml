# Two CPU ranks. Without MPI, Accelerate starts several processes only as MULTI_GPU.
distributed_type: MULTI_GPU
use_cpu: true
num_processes: 2
num_machines: 1
mixed_precision: "no"
deepspeed_config:  # plain-zero reads this section; DeepSpeed is not needed
  zero_stage: 2
