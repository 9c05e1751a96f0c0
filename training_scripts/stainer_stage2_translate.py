"""The stainer, stage 2: unpaired translation, from the pretrained generator.

Its options are those of `slidefree train stainer`.

accelerate launch --config_file training_scripts/launch/one_gpu.yaml \\
    training_scripts/stainer_stage2_translate.py --data volumes --out stainer --recipe finetune
"""

import sys

from slidefree.cli import main

if __name__ == "__main__":
    main(["train", "stainer", *sys.argv[1:], "--stages", "translate"])
