# One process a GPU. For another number of GPUs, change num_processes or pass --num_processes.
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
mixed_precision: bf16
deepspeed_config:  # plain-zero reads this section; DeepSpeed is not needed
  zero_stage: 2
