# accelerate launch --config_file configs/fsdp.yaml --num_processes 4 -m hf_lowres run ...
# The trainer chooses what to shard, so accelerate's other fsdp_config keys have no effect.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
