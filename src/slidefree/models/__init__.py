"""The models. Importing this package lets the Auto classes load them without `trust_remote_code`.

SIMPLER needs no entry: it is saved as a stock `dinov2`, and an entry would capture other people's models.
"""

from transformers import AutoConfig, AutoImageProcessor, AutoModel

from slidefree.models.mil import AttentionMilConfig, AttentionMilModel
from slidefree.models.simpler import SimplerConfig, SimplerForPreTraining, SimplerImageProcessor, SimplerModel
from slidefree.models.stainer import STAINERS, BitStainerConfig, BitStainerImageProcessor, BitStainerModel

for _config, _model in (STAINERS | {AttentionMilConfig: AttentionMilModel}).items():
    AutoConfig.register(_config.model_type, _config)
    AutoModel.register(_config, _model)
for _config in STAINERS:
    AutoImageProcessor.register(
        _config, image_processor_classes=dict.fromkeys(("pil", "torchvision"), BitStainerImageProcessor)
    )

__all__ = [
    "AttentionMilConfig",
    "AttentionMilModel",
    "BitStainerConfig",
    "BitStainerImageProcessor",
    "BitStainerModel",
    "SimplerConfig",
    "SimplerForPreTraining",
    "SimplerImageProcessor",
    "SimplerModel",
]
