"""Made-up worlds, and the engine steering their traffic."""
