"""Every speed benchmark, each beside its baseline. With a GPU: its tests and timings, from generated inputs alone."""

import subprocess
import sys
import time

import torch

from benchmarks.common import parser

ON_A_CPU = {
    "stain": "stain --precisions fp32 auto int8",
    "embed": "embed --precisions fp32 auto int8",
    "precision": "precision",
    "scaling": "scaling",
    "memory": "memory",
    "simpler-step": "train_step --recipe paper --set init=facebook/dinov2-small batch_size=4 --steps 2",
    "stainer-step": "stainer_step",
}
ON_A_GPU = {
    "stain": "stain --depth 32 --precisions auto fp32",
    "embed": "embed --tiles 10000 --precisions auto",
    "simpler-step": "train_step --recipe paper --steps 5",
    "stainer-step": "stainer_step --repeats 3",
}


def main() -> None:
    parts = ON_A_GPU if torch.cuda.is_available() else ON_A_CPU
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all")
    options = arguments.parse_args()
    if unknown := set(options.parts) - set(parts):
        arguments.error(f"there is no part {min(unknown)}")
    commands = {
        name: [*f"benchmarks.{parts[name]}".split(), "--shared", options.shared] for name in options.parts or parts
    }
    if torch.cuda.is_available() and not options.parts:
        commands = {"tests": ["pytest", "--quiet", "tests/test_gpu.py"]} | commands
    failed = []
    for name, command in commands.items():
        print(f"\n== {name}", flush=True)
        start = time.perf_counter()
        if subprocess.run([sys.executable, "-m", *command]).returncode:
            failed.append(name)
        print(f"({time.perf_counter() - start:.0f} s)", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
