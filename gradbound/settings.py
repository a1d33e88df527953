from dataclasses import dataclass
@dataclass(frozen=True)
class TrainSettings:
    epochs: int = 50
    batch_size: int = 128
    learning_rate: float = 0.01
    momentum: float = 0.9
    precision: str = "float32"
