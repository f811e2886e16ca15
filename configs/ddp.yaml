# accelerate launch --config_file configs/ddp.yaml --num_processes 4 -m hf_lowres run ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
