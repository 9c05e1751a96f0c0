"""SIMPLER, stage 1: DINO self-distillation on both modalities.

Its options are those of `slidefree train simpler`.

accelerate launch --config_file training_scripts/launch/one_gpu.yaml \\
    training_scripts/simpler_stage1_dino.py --data tiles --out encoder --recipe finetune
"""

import sys

from slidefree.cli import main

if __name__ == "__main__":
    main(["train", "simpler", *sys.argv[1:], "--stages", "1"])
