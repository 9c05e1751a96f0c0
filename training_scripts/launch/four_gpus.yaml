# The recipe's batch size is per GPU. It also sets the precision and the accumulation.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
use_cpu: false
