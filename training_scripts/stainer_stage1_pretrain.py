"""The stainer, stage 1: masked-autoencoder pretraining on both domains.

Its options are those of `slidefree train stainer`.

accelerate launch --config_file training_scripts/launch/one_gpu.yaml \\
    training_scripts/stainer_stage1_pretrain.py --data volumes --out stainer --recipe finetune
"""

import sys

from slidefree.cli import main

if __name__ == "__main__":
    main(["train", "stainer", *sys.argv[1:], "--stages", "pretrain"])
