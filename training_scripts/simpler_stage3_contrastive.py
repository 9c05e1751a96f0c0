"""SIMPLER, stage 3, which adds the paired contrastive loss.

Its options are those of `slidefree train simpler`.

accelerate launch --config_file training_scripts/launch/one_gpu.yaml \\
    training_scripts/simpler_stage3_contrastive.py --data tiles --out encoder --recipe finetune
"""

import sys

from slidefree.cli import main

if __name__ == "__main__":
    main(["train", "simpler", *sys.argv[1:], "--stages", "3"])
