"""The slide classifier's configuration."""

from typing import Any

from transformers import PreTrainedConfig


class AttentionMilConfig(PreTrainedConfig):
    """Gated attention over a slide's tiles (Ilse et al., 2018). The sizes are those of PANTHER's baseline.

    Args:
        feature_size: Length of a tile's feature vector.
        num_members: Networks whose logits are averaged. Cross-validation leaves one for each fold.
        features: Which encoder and tiles the features must come from.
    """

    model_type = "attention_mil"

    feature_size: int = 1024
    hidden_size: int = 512
    attention_size: int = 384
    dropout: float = 0.25
    num_members: int = 1
    features: dict[str, Any] | None = None
    format_version: int = 1


AttentionMilConfig.register_for_auto_class()
