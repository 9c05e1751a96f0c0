from .configuration_mil import AttentionMilConfig
from .modeling_mil import AttentionMilModel

__all__ = ["AttentionMilConfig", "AttentionMilModel"]
