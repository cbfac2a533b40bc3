"""How well an emulator predicts runs that it has not seen."""
